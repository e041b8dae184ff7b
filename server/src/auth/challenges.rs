//! Makes the challenges of MUNGE logins, each of which this server accepts once.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use uuid::Uuid;

const LIFETIME: Duration = Duration::from_mins(1);
/// At most this many logins can succeed within one lifetime.
const MAX_USED: usize = 100_000;

/// A challenge is the time at which it was made, random bytes, and a keyed hash of both. So a challenge takes no memory
/// until someone whom MUNGE vouches for returns it.
pub struct Challenges {
    key: [u8; 32],
    started: Instant,
    used: Mutex<BTreeSet<(Duration, [u8; 32])>>,
}

impl Default for Challenges {
    fn default() -> Self {
        let key = blake3::hash(&[Uuid::new_v4().into_bytes(), Uuid::new_v4().into_bytes()].concat()).into();
        Self { key, started: Instant::now(), used: Mutex::default() }
    }
}

impl Challenges {
    pub fn issue(&self) -> Vec<u8> {
        let start = [&self.started.elapsed().as_secs().to_be_bytes()[..], Uuid::new_v4().as_bytes()].concat();
        [&start[..], blake3::keyed_hash(&self.key, &start).as_bytes()].concat()
    }

    /// Returns true if this server has lately issued `challenge`, and has not accepted it before.
    pub fn accept(&self, challenge: &[u8]) -> bool {
        let Some(((start, hash), time)) = challenge.split_last_chunk().zip(challenge.first_chunk()) else {
            return false;
        };
        let (issued, cutoff) =
            (Duration::from_secs(u64::from_be_bytes(*time)), self.started.elapsed().saturating_sub(LIFETIME));
        let mut used = self.used.lock();
        *used = used.split_off(&(cutoff, [0; 32]));
        // BLAKE3 hashes compare in constant time.
        blake3::keyed_hash(&self.key, start) == *hash
            && issued >= cutoff
            && used.len() < MAX_USED
            && used.insert((issued, *hash))
    }
}
