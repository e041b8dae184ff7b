//! Keeps the certificate authority that a farm has made for itself, in a file of the data directory.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use super::layout::AUTHORITY;

pub fn read(dir: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(dir.join(AUTHORITY)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some),
    }
}

/// Writes the authority durably. Tokens will hold the authority's pin, so it must outlast a loss of power.
pub fn write(dir: &Path, authority: &[u8]) -> io::Result<()> {
    let temporary = dir.join(AUTHORITY).with_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
    file.write_all(authority)?;
    file.sync_all()?;
    fs::rename(temporary, dir.join(AUTHORITY))?;
    File::open(dir)?.sync_all()
}
