//! Looks up Unix users and their groups in the host's directory, such as /etc/group or LDAP.

use std::{
    ffi::CString,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use headroom_support::blocking;
use lru::LruCache;
use nix::unistd::{Group, User, getgrouplist};
use tokio::sync::{Mutex, Semaphore};

use super::AuthError;

const MAX_CACHED: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();
/// A directory that hangs holds at most this many of the threads that may block.
const LOOK_UP_CONCURRENCY: usize = 4;
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(20);

/// A Unix user's name, and the names of all that user's groups.
pub struct UnixUser {
    pub name: String,
    pub groups: Vec<String>,
}

/// The directory's last answer for one user id, and when it was asked. Requests of one user wait for one look-up.
type Answer = Mutex<Option<(Instant, Option<Arc<UnixUser>>)>>;

/// A cache in front of the directory.
pub struct UnixUsers {
    answers: parking_lot::Mutex<LruCache<u32, Arc<Answer>>>,
    permits: Arc<Semaphore>,
}

impl Default for UnixUsers {
    fn default() -> Self {
        Self {
            answers: LruCache::sparse(MAX_CACHED).into(),
            permits: Arc::new(Semaphore::new(LOOK_UP_CONCURRENCY)),
        }
    }
}

impl UnixUsers {
    /// Returns the user with this id as the directory had them within `max_age`, or `None` if there is no such user.
    pub async fn find(&self, id: u32, max_age: Duration) -> Result<Option<Arc<UnixUser>>, AuthError> {
        let answer = self.answers.lock().get_or_insert(id, Arc::default).clone();
        let find = async {
            let mut answer = answer.lock().await;
            if let Some((_, user)) = answer.as_ref().filter(|(asked_at, _)| asked_at.elapsed() < max_age) {
                return Ok(user.clone());
            }
            let (permit, asked_at) = (self.permits.clone().acquire_owned().await, Instant::now());
            let user = blocking(move || (look_up(id), permit)).await?.0?.map(Arc::new);
            *answer = Some((asked_at, user.clone()));
            Ok(user)
        };
        let found = tokio::time::timeout(LOOK_UP_TIMEOUT, find).await;
        found.unwrap_or(Err(std::io::ErrorKind::TimedOut.into())).map_err(|error: std::io::Error| {
            AuthError::Unavailable(format!("the server cannot look up Unix user {id}: {error}. Try again"))
        })
    }
}

fn look_up(id: u32) -> std::io::Result<Option<UnixUser>> {
    let Some(user) = User::from_uid(id.into())? else { return Ok(None) };
    let ids = getgrouplist(&CString::new(user.name.as_str())?, user.gid)?;
    // A group whose name cannot be found gives nothing, and does not keep the others from applying.
    let groups = ids.into_iter().filter_map(|id| Some(Group::from_gid(id).ok()??.name)).collect();
    Ok(Some(UnixUser { name: user.name, groups }))
}
