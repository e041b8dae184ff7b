//! Groups blobs for the batch calls of the content-addressed store.

/// Blobs up to this size go in batches; larger ones are streamed.
pub const BATCHED_BYTES: u64 = 1 << 20;
/// What a digest and a status add to each blob of a batch, generously.
const ENTRY_OVERHEAD: u64 = 256;

/// Groups `items` so that each group fits one batch call, or is one blob too large for any.
pub fn batches<T>(items: impl IntoIterator<Item = T>, size: impl Fn(&T) -> u64) -> Vec<Vec<T>> {
    let (mut groups, mut open, mut bytes) = (Vec::new(), Vec::new(), 0);
    for item in items {
        let size = size(&item);
        if size > BATCHED_BYTES {
            groups.push(vec![item]);
            continue;
        }
        if bytes + size + ENTRY_OVERHEAD > 2 * BATCHED_BYTES {
            groups.push(std::mem::take(&mut open));
            bytes = 0;
        }
        bytes += size + ENTRY_OVERHEAD;
        open.push(item);
    }
    groups.extend((!open.is_empty()).then_some(open));
    groups
}
