//! Reads entries that the catalogue has found: from their rows, or from the bucket through the cache.

use super::{catalog::CatalogEntry, outage::outage, store::SharedStore};
use crate::{error::Result, reader::Reader};

/// The most objects that one read tries for the same entry.
const MAX_OBJECTS_TRIED: usize = 3;

impl SharedStore {
    /// Opens the bytes of an entry. If its object is gone or corrupt, the entry is dropped.
    pub(super) async fn open_entry(&self, mut found: Option<CatalogEntry>) -> Result<Option<Reader>> {
        // The object may be deleted between the look-up and the download, and the entry may then name another.
        for _ in 0..MAX_OBJECTS_TRIED {
            let Some(entry) = found else { return Ok(None) };
            let Some((object, digest)) = entry.object.clone().zip(entry.digest()) else {
                return Ok(entry.data.map(Reader::from_bytes));
            };
            if let Some(reader) = self.cache.fetch(object, digest).await? {
                return Ok(Some(reader));
            }
            self.catalog.discard(&entry).await?;
            found = self.catalog.look_up_one(&entry.key).await?;
        }
        Err(outage("bucket", "it keeps losing an object"))
    }
}
