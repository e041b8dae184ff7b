//! Groups blobs for the batch calls of the content-addressed store.

/// Blobs up to this size go in batches; larger ones are streamed.
pub const BATCHED_BYTES: u64 = 1 << 20;
/// What a digest and a status add to each blob of a batch, generously.
const ENTRY_OVERHEAD_BYTES: u64 = 256;

/// Groups `items` so that each group fits one batch call, or is one blob too large for any.
pub fn batches<T>(items: impl IntoIterator<Item = T>, size: impl Fn(&T) -> u64) -> Vec<Vec<T>> {
    let (mut groups, mut current, mut bytes) = (Vec::new(), Vec::new(), 0);
    for item in items {
        let size = size(&item);
        if size > BATCHED_BYTES {
            groups.push(vec![item]);
            continue;
        }
        if bytes + size + ENTRY_OVERHEAD_BYTES > 2 * BATCHED_BYTES {
            groups.push(std::mem::take(&mut current));
            bytes = 0;
        }
        bytes += size + ENTRY_OVERHEAD_BYTES;
        current.push(item);
    }
    groups.extend((!current.is_empty()).then_some(current));
    groups
}
