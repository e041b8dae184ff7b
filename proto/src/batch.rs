//! Groups blobs for the batch calls of the content-addressable store (CAS).

/// The size of the largest blob that goes in a batch call. Larger blobs are streamed.
pub const MAX_BATCHED_BLOB_BYTES: u64 = 1 << 20;
/// A generous estimate of the bytes that a digest and a status add to each blob of a batch.
const ENTRY_OVERHEAD_BYTES: u64 = 256;

/// Groups `items` so that each group either fits one batch call, or is a single blob that is too large to batch.
pub fn batches<T>(items: impl IntoIterator<Item = T>, size: impl Fn(&T) -> u64) -> Vec<Vec<T>> {
    let (mut groups, mut current, mut bytes) = (Vec::new(), Vec::new(), 0);
    for item in items {
        let size = size(&item);
        if size > MAX_BATCHED_BLOB_BYTES {
            groups.push(vec![item]);
            continue;
        }
        if bytes + size + ENTRY_OVERHEAD_BYTES > 2 * MAX_BATCHED_BLOB_BYTES {
            groups.push(std::mem::take(&mut current));
            bytes = 0;
        }
        bytes += size + ENTRY_OVERHEAD_BYTES;
        current.push(item);
    }
    groups.extend((!current.is_empty()).then_some(current));
    groups
}
