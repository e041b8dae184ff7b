//! Keeps the certificate authority that a farm has made for itself.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use super::{Result, Store, index::Index};

/// The file in a data directory, and the key in a shared store.
pub const AUTHORITY: &str = "AUTHORITY";

impl Store {
    /// Returns the farm's certificate authority. If it has none yet, `fresh` becomes it.
    pub async fn authority(&self, fresh: Vec<u8>) -> Result<Vec<u8>> {
        if let Some(shared) = &self.shared {
            return shared.keep_first(AUTHORITY.as_bytes(), &fresh).await;
        }
        let keep_first = move |index: &Index| match index.authority()? {
            Some(stored) => Ok(stored),
            None => write(index.dir(), &fresh).map(|()| fresh),
        };
        self.run(move |index| Ok(keep_first(index)?)).await
    }
}

impl Index {
    fn dir(&self) -> &Path {
        self.database.0.path().parent().unwrap_or(Path::new("."))
    }

    pub(super) fn authority(&self) -> io::Result<Option<Vec<u8>>> {
        match fs::read(self.dir().join(AUTHORITY)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some),
        }
    }
}

/// Tokens will hold the authority's pin, so it must outlast a loss of power.
pub fn write(dir: &Path, authority: &[u8]) -> io::Result<()> {
    let draft = dir.join(AUTHORITY).with_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(authority)?;
    file.sync_all()?;
    fs::rename(draft, dir.join(AUTHORITY))?;
    File::open(dir)?.sync_all()
}
