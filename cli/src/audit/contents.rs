//! Reads the binaries in a wheel, or a program and the libraries that it bundles. Reading blocks.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Seek},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use headroom_proto::{ByteSize, platform::Elf};

const ELF_MAGIC: &[u8] = b"\x7fELF";
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
/// The maximum size of a binary in a wheel, each of which is unpacked into a temporary file.
const MAX_MEMBER_SIZE: ByteSize = ByteSize::gib(8);
const MAX_BINARIES: usize = 10_000;

/// The binaries to audit, by their path in the wheel or by their file name.
pub type Binaries = BTreeMap<String, Elf>;

/// Reads the binaries of the wheel, shared library or program at `path`.
pub fn read(path: &Path) -> Result<Binaries> {
    if !path.metadata()?.is_file() {
        bail!("it is not a file. Name a wheel, a shared library or a program");
    }
    let mut file = File::open(path)?;
    let binaries = match read_magic(&mut file)?.as_slice() {
        ZIP_MAGIC => read_wheel(file)?,
        ELF_MAGIC => read_with_origin_libraries(path)?,
        _ => bail!("it is neither a wheel nor a Linux library or program"),
    };
    if let Some((name, _)) = binaries.iter().find(|(_, elf)| elf.lacks_section_headers) {
        bail!(
            "{name} has no section headers, so what it needs cannot be read. Audit it before it is stripped of them"
        );
    }
    Ok(binaries)
}

/// Returns the entries of the binary's search path that begin with `$ORIGIN`, without that prefix.
fn relative_search_path(elf: &Elf) -> impl Iterator<Item = &str> {
    let relative = elf
        .search_path
        .iter()
        .filter_map(|dir| dir.strip_prefix("$ORIGIN").or(dir.strip_prefix("${ORIGIN}")));
    relative.map(|dir| dir.trim_start_matches('/'))
}

/// Returns the binary among `binaries` that the loader would use for `library`. It must be in a directory that some
/// binary's search path names.
pub fn bundled<'a>(binaries: &'a Binaries, library: &str) -> Option<&'a Elf> {
    binaries.iter().find_map(|(name, elf)| {
        relative_search_path(elf).find_map(|dir| {
            let mut path: Vec<_> = name.split('/').collect();
            path.pop();
            for part in dir.split('/').filter(|part| !["", "."].contains(part)) {
                if part == ".." { _ = path.pop() } else { path.push(part) }
            }
            path.push(library);
            // Outside a wheel, bundled libraries are listed under their bare names.
            binaries.get(&path.join("/")).or_else(|| binaries.get(library).filter(|_| !name.contains('/')))
        })
    })
}

fn read_magic(source: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    source.take(4).read_to_end(&mut start).map(|_| start)
}

fn read_wheel(file: File) -> Result<Binaries> {
    let mut wheel = zip::ZipArchive::new(file).context("the wheel is damaged. Download or build it again")?;
    let mut binaries = Binaries::new();
    for index in 0..wheel.len() {
        let mut member = wheel.by_index(index)?;
        let name = String::from_utf8_lossy(member.name_raw()).replace(char::is_control, "?");
        let start = read_magic(&mut member).with_context(|| format!("{name} is damaged"))?;
        if [&b"\xcf\xfa\xed\xfe"[..], b"MZ\x90\0"].contains(&start.as_slice())
            && [".so", ".pyd"].iter().any(|end| name.ends_with(end))
        {
            bail!("{name} is for macOS or Windows, and pools run Linux");
        }
        if start != ELF_MAGIC {
            continue;
        }
        let mut copy = tempfile::tempfile().context("cannot make a temporary file. Set TMPDIR")?;
        let size = io::copy(&mut ELF_MAGIC.chain(member).take(MAX_MEMBER_SIZE.0), &mut copy);
        if size.with_context(|| format!("cannot unpack {name}"))? == MAX_MEMBER_SIZE.0
            || binaries.len() == MAX_BINARIES
        {
            bail!(
                "a wheel may hold {MAX_BINARIES} binaries of up to {MAX_MEMBER_SIZE} each, and {name} is beyond that"
            );
        }
        copy.rewind()?;
        let elf = Elf::read_with_symbols(copy).with_context(|| format!("{name} is damaged"))?;
        // Object files and GPU code are never given to the loader.
        binaries.extend(elf.is_loadable.then_some((name, elf)));
    }
    Ok(binaries)
}

/// Reads the binary at `path`, and the libraries that it finds through `$ORIGIN`.
fn read_with_origin_libraries(path: &Path) -> Result<Binaries> {
    let (mut binaries, mut pending) = (Binaries::new(), vec![PathBuf::from(path)]);
    while let Some(path) = pending.pop() {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if binaries.contains_key(&name) || binaries.len() == MAX_BINARIES {
            continue;
        }
        let elf = Elf::read_with_symbols(File::open(&path)?)
            .with_context(|| format!("{name} is damaged or cut short"))?;
        if !elf.is_loadable {
            bail!("{name} is an object file or GPU code. Name what it is linked into");
        }
        let origin = path.canonicalize()?.with_file_name("");
        let directories: Vec<_> = relative_search_path(&elf).map(|dir| origin.join(dir)).collect();
        let find_library =
            |needed| directories.iter().map(|dir| dir.join(needed)).find(|path| path.is_file());
        pending.extend(elf.needed.iter().filter_map(find_library));
        binaries.insert(name, elf);
    }
    Ok(binaries)
}
