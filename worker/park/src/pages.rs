//! Chooses the pages of a process that are moved to the file.
//!
//! A page is moved only if it is anonymous, in RAM, and mapped by this process alone. A page that a fork shares would
//! come back as one copy for each process, and shared mappings and files stay where other processes can use them.

use std::{ops::Range, sync::LazyLock};

use procfs::{
    KernelVersion,
    process::{MMPermissions, MMapPath, MemoryMap, MemoryPageFlags, PageInfo, Process, VmFlags},
};

use crate::{Error, tracee::MAX_RANGES};

/// The most bytes in one batch. Memory is freed batch by batch, so that other processes have it early.
const MAX_BATCH_BYTES: u64 = 4 << 20;
/// The most by which a mapping's size may exceed its resident part. A sanitizer maps terabytes that it never touches,
/// and listing those pages would take minutes.
const MAX_SPARSENESS: u64 = 4096;
/// The number of pages that are looked up at once.
const LOOKUP_BATCH_SIZE: usize = 16_384;
/// The flags of mappings that are locked, belong to a device, grow by themselves, or have their faults handled by the
/// program.
const UNMOVABLE: VmFlags = VmFlags::LO
    .union(VmFlags::IO)
    .union(VmFlags::PF)
    .union(VmFlags::HT)
    .union(VmFlags::GD)
    .union(VmFlags::UM)
    .union(VmFlags::UW);

/// This says whether the kernel tells for each page that one process alone maps it.
static KNOWS_EXCLUSIVE_PAGES: LazyLock<bool> =
    LazyLock::new(|| KernelVersion::current().is_ok_and(|kernel| kernel >= KernelVersion::new(4, 2, 0)));

/// Pages that are copied with one call and discarded with another.
pub struct Batch {
    /// The pages, in order. Nothing is mapped between them, so the whole span can be discarded.
    pub ranges: Vec<Range<u64>>,
    pub bytes: u64,
}

impl Batch {
    pub fn span(&self) -> Range<u64> {
        self.ranges.first().map_or(0, |first| first.start)..self.ranges.last().map_or(0, |last| last.end)
    }
}

/// Lists the pages to move among the `mappings` of `process`, except those that overlap `kept`.
pub fn movable(process: &Process, mappings: &[MemoryMap], kept: &Range<u64>) -> Result<Vec<Batch>, Error> {
    let (page_size, mut pagemap, mut batches) = (procfs::page_size(), process.pagemap()?, Vec::new());
    let index = |address: u64| usize::try_from(address / page_size).unwrap_or(usize::MAX);
    for mapping in mappings.iter().filter(|mapping| is_movable(mapping)) {
        let (pages, mut open) = (index(mapping.address.0)..index(mapping.address.1), None::<Batch>);
        let mut unseen = field_bytes(mapping, "Anonymous");
        for first in pages.clone().step_by(LOOKUP_BATCH_SIZE) {
            if unseen == 0 {
                break;
            }
            let infos = pagemap.get_range_info(first..pages.end.min(first + LOOKUP_BATCH_SIZE))?;
            for (page, info) in (first as u64..).zip(infos) {
                let (start, end) = (page * page_size, (page + 1) * page_size);
                match info {
                    PageInfo::MemoryPage(flags) if !flags.contains(MemoryPageFlags::PRESENT) => {}
                    PageInfo::MemoryPage(flags)
                        if is_private(flags) && (end <= kept.start || kept.end <= start) =>
                    {
                        batches.extend(open.take_if(|batch| {
                            batch.bytes >= MAX_BATCH_BYTES || batch.ranges.len() >= MAX_RANGES
                        }));
                        let batch = open.get_or_insert(Batch { ranges: Vec::new(), bytes: 0 });
                        (batch.bytes, unseen) = (batch.bytes + page_size, unseen.saturating_sub(page_size));
                        match batch.ranges.last_mut() {
                            Some(last) if last.end == start => last.end = end,
                            _ => batch.ranges.push(start..end),
                        }
                    }
                    // A page that stays must not lie within a batch's span.
                    _ => batches.extend(open.take()),
                }
            }
        }
        batches.extend(open);
    }
    Ok(batches)
}

/// Returns whether much of `mapping` was given back with `MADV_FREE`. Those pages look like any others, and would come
/// back from the file as memory that the kernel can no longer take.
pub fn has_freed_pages(mapping: &MemoryMap) -> bool {
    field_bytes(mapping, "LazyFree") > field_bytes(mapping, "Anonymous") / 32
}

fn is_movable(mapping: &MemoryMap) -> bool {
    let size = |name| field_bytes(mapping, name);
    mapping.inode == 0
        && mapping.pathname != MMapPath::Stack
        && !has_freed_pages(mapping)
        && mapping.perms.contains(MMPermissions::READ | MMPermissions::WRITE | MMPermissions::PRIVATE)
        && !mapping.extension.vm_flags.intersects(UNMOVABLE)
        && size("Anonymous") * MAX_SPARSENESS >= mapping.address.1 - mapping.address.0
        && (*KNOWS_EXCLUSIVE_PAGES || size("Shared_Clean") + size("Shared_Dirty") == 0)
}

fn field_bytes(mapping: &MemoryMap, name: &str) -> u64 {
    mapping.extension.map.get(name).copied().unwrap_or(0)
}

fn is_private(flags: MemoryPageFlags) -> bool {
    !flags.contains(MemoryPageFlags::FILE)
        && (flags.contains(MemoryPageFlags::MMAP_EXCLUSIVE) || !*KNOWS_EXCLUSIVE_PAGES)
}
