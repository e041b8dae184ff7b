//! Reads from an ELF file what it needs from the system that loads it, and what it provides.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
};

use object::{
    Endianness, ReadCache, ReadRef, elf,
    read::elf::{Dyn, FileHeader, ProgramHeader, SectionTable, Sym},
};

/// The dynamic-linking information of one ELF file.
#[derive(Debug, Clone, Default)]
pub struct Elf {
    /// The architecture, spelt as in the `arch` fact.
    pub arch: String,
    /// True if the file is a program or a shared library for a CPU, and not an object file or GPU code.
    pub is_loadable: bool,
    /// True if the file is linked dynamically but has no section headers, so that the lists here are empty.
    pub lacks_section_headers: bool,
    /// The path of the dynamic loader that the file asks for.
    pub interpreter: Option<String>,
    /// The library's SONAME.
    pub soname: Option<String>,
    /// The shared libraries that the file needs, from its `DT_NEEDED` entries.
    pub needed: Vec<String>,
    /// The directories in the file's RUNPATH or RPATH.
    pub search_path: Vec<String>,
    /// The symbol versions that the file defines.
    pub defines: BTreeSet<String>,
    /// The symbol versions that the file needs, keyed by library and version. Weak references are left out. The value
    /// is one symbol that has that version, if symbols were read.
    pub requires: BTreeMap<(String, String), Option<String>>,
}

impl Elf {
    /// Reads only the parts of `file` that matter here. Returns `None` unless it is valid ELF. This call blocks.
    pub fn read(file: File) -> Option<Self> {
        Self::read_file(file, false)
    }

    /// Does the same as [`Self::read`], and also finds an example symbol for each entry of [`Self::requires`].
    pub fn read_with_symbols(file: File) -> Option<Self> {
        Self::read_file(file, true)
    }

    fn read_file(file: File, symbols: bool) -> Option<Self> {
        let data = &ReadCache::new(file);
        (parse::<elf::FileHeader64<Endianness>>(data, symbols))
            .or_else(|_| parse::<elf::FileHeader32<Endianness>>(data, symbols))
            .ok()
    }
}

fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(char::is_control, "?")
}

fn parse<'a, H: FileHeader<Endian = Endianness>>(
    data: impl ReadRef<'a>,
    symbols: bool,
) -> object::Result<Elf> {
    let header = H::parse(data)?;
    let endian = header.endian()?;
    let arch = match (header.e_machine(endian), header.is_class_64(), endian) {
        (elf::EM_X86_64, true, _) => "x86_64".into(),
        (elf::EM_386, ..) => "i686".into(),
        (elf::EM_PPC64, _, Endianness::Little) => "ppc64le".into(),
        (elf::EM_PPC64, _, Endianness::Big) => "ppc64".into(),
        (elf::EM_AARCH64, true, _) => "aarch64".into(),
        (elf::EM_S390, true, _) => "s390x".into(),
        (elf::EM_RISCV, true, _) => "riscv64".into(),
        (machine, ..) => format!("ELF machine {machine:?}"),
    };
    let is_linked = matches!(header.e_type(endian), elf::ET_EXEC | elf::ET_DYN);
    let is_loadable = is_linked && !matches!(header.e_machine(endian), elf::EM_CUDA | elf::EM_AMDGPU);
    let mut found = Elf { arch, is_loadable, ..Elf::default() };
    for segment in header.program_headers(endian, data)? {
        found.interpreter = found.interpreter.or(segment.interpreter(endian, data)?.map(printable));
    }
    let sections = header.sections(endian, data)?;
    let is_dynamic =
        header.program_headers(endian, data)?.iter().any(|segment| segment.p_type(endian) == elf::PT_DYNAMIC);
    found.lacks_section_headers = is_dynamic && sections.is_empty();
    if let Some((entries, link)) = sections.dynamic(endian, data)? {
        let strings = sections.strings(endian, data, link)?;
        for entry in entries.iter().filter(|entry| entry.is_string(endian)) {
            let value = printable(entry.string(endian, strings)?);
            match entry.tag(endian) {
                elf::DT_NEEDED => found.needed.push(value),
                elf::DT_SONAME => found.soname = Some(value),
                elf::DT_RUNPATH | elf::DT_RPATH => {
                    found.search_path.extend(value.split(':').map(String::from));
                }
                _ => {}
            }
        }
    }
    if let Some((mut definitions, link)) = sections.gnu_verdef(endian, data)? {
        let strings = sections.strings(endian, data, link)?;
        while let Some((definition, mut names)) = definitions.next()? {
            if let Some(name) = names.next()?
                && !definition.vd_flags.get(endian).contains(elf::VER_FLG_BASE)
            {
                found.defines.insert(printable(name.name(endian, strings)?));
            }
        }
    }
    found.requires = required_versions(&sections, endian, data, symbols)?;
    Ok(found)
}

fn required_versions<'a, H: FileHeader<Endian = Endianness>, R: ReadRef<'a>>(
    sections: &SectionTable<'a, H, R>,
    endian: Endianness,
    data: R,
    with_symbols: bool,
) -> object::Result<BTreeMap<(String, String), Option<String>>> {
    let mut requires = BTreeMap::new();
    if let Some((mut libraries, link)) = sections.gnu_verneed(endian, data)? {
        let strings = sections.strings(endian, data, link)?;
        while let Some((library, mut versions)) = libraries.next()? {
            while let Some(version) = versions.next()? {
                if !version.vna_flags.get(endian).contains(elf::VER_FLG_WEAK) {
                    let key = (
                        printable(library.file(endian, strings)?),
                        printable(version.name(endian, strings)?),
                    );
                    requires.insert(key, None);
                }
            }
        }
    }
    if with_symbols && let Some(versions) = sections.versions(endian, data)? {
        let symbols = sections.symbols(endian, data, elf::SHT_DYNSYM)?;
        for (index, symbol) in symbols.enumerate() {
            if let Some(version) = versions.version(versions.version_index(endian, index).index())?
                && let Some(library) = version.file()
                && let Some(example @ None) =
                    requires.get_mut(&(printable(library), printable(version.name())))
            {
                *example = Some(printable(symbol.name(endian, symbols.strings())?));
            }
        }
    }
    Ok(requires)
}
