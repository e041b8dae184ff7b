//! Reads the kinds of value that several tables have.

use headroom_proto::{ByteSize, Invalid, invalid};
use headroom_support::config_file::Table;

/// Reads `key` as a size, which must be at least 1 MiB.
pub fn read_size(table: &mut Table, key: &'static str) -> Result<Option<ByteSize>, Invalid> {
    let size = table.value::<ByteSize>(key)?;
    size.map(|size| size.at_least(ByteSize::mib(1), key)).transpose().map_err(|error| table.locate(error))
}

/// Reads `key` as a whole number, which must be at least `min`.
pub fn read_count(table: &mut Table, key: &'static str, min: u32) -> Result<Option<u32>, Invalid> {
    match table.value(key)? {
        Some(count) if count < min => {
            Err(table.locate(invalid!("{key} is {count}, but must be at least {min}")))
        }
        count => Ok(count),
    }
}
