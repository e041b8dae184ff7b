//! The action cache. A result is a hit only while every blob that it refers to is stored.

use futures::FutureExt;
use headroom_proto::{
    ByteSize, Digest, DigestFunction, Instance, Invalid, directory, invalid, limits,
    reapi::{self, ActionResult},
    v1,
};
use headroom_support::blocking;
use prost::Message;

use super::{PACKED_BYTES, Reader, Result, Store, StoreError, database::Key};

#[derive(Clone, PartialEq, Message)]
struct StoredResult {
    #[prost(message, optional, tag = "1")]
    result: Option<ActionResult>,
    /// None if a client uploaded it.
    #[prost(message, optional, tag = "2")]
    origin: Option<Origin>,
}

/// Where the farm made a result.
#[derive(Clone, PartialEq, Message)]
pub struct Origin {
    #[prost(string, tag = "1")]
    pub pool: String,
    #[prost(string, tag = "2")]
    pub fingerprint: String,
    /// The action's, which chose that pool.
    #[prost(message, repeated, tag = "3")]
    pub properties: Vec<reapi::platform::Property>,
    /// What the action read beside its inputs, if its worker said.
    #[prost(message, optional, tag = "4")]
    pub host_files: Option<v1::HostFiles>,
    /// The kind of processor that it ran on, if the result may depend on that.
    #[prost(string, tag = "5")]
    pub processor: String,
    /// The action is known to have compiled for that processor.
    #[prost(bool, tag = "6")]
    pub targets_processor: bool,
    #[prost(uint64, tag = "7")]
    pub made_at_ms: u64,
}

/// The parts of a result that a client would like to have in the reply itself.
#[derive(Debug, Clone, Default)]
pub struct Inline {
    pub stdout: bool,
    pub stderr: bool,
    pub files: Vec<String>,
}

/// The blobs that a result names directly.
#[derive(Default)]
struct References {
    files: Vec<Digest>,
    trees: Vec<Digest>,
    directories: Vec<Digest>,
}

impl Store {
    /// The result of `action`, if it is complete and its origin still holds. This counts as using all
    /// of its blobs.
    pub async fn result(
        &self,
        instance: &Instance,
        action: Digest,
        holds: impl FnOnce(&Origin) -> bool,
    ) -> Result<Option<ActionResult>> {
        let key = Key::result(instance, &action);
        let stored = if let Some(shared) = &self.shared {
            // A result is always in the database, so this reader holds it in memory.
            shared.reader(&key).boxed().await?.map_or(Ok(None), Reader::into_bytes)?
        } else if let Some(stored) = self.index.read_now(&key) {
            Some(stored)
        } else {
            self.run(move |index| Reader::open(index, &key)?.map_or(Ok(None), Reader::into_bytes)).await?
        };
        let Some(stored) = stored else { return Ok(None) };
        let StoredResult { result, origin } = StoredResult::decode(stored.as_slice())?;
        let Some(result) = result.filter(|_| origin.as_ref().is_none_or(holds)) else { return Ok(None) };
        match self.check_complete(instance, action.function, &result).await {
            Ok(()) => Ok(Some(result)),
            Err(StoreError::Missing(_) | StoreError::Invalid(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Stores or replaces the result of `action`.
    pub async fn put_result(
        &self,
        instance: &Instance,
        action: Digest,
        result: ActionResult,
        origin: Option<Origin>,
    ) -> Result<()> {
        References::of(action.function, &result)?;
        // The server adds a little metadata to a result that a worker has measured.
        if result.encoded_len() > limits::RESULT_BYTES + 4096 {
            let [size, most] =
                [result.encoded_len(), limits::RESULT_BYTES].map(|bytes| ByteSize(bytes as u64));
            return Err(
                invalid!("the result takes {size}, and may take {most}. Refer to blobs by digest").into()
            );
        }
        let stored = StoredResult { result: Some(result), origin };
        let key = Key::result(instance, &action);
        if let Some(shared) = &self.shared {
            return shared.put_bytes(key, stored.encode_to_vec()).boxed().await;
        }
        self.writer.write(self.index.clone(), key, stored.encode_to_vec()).await
    }

    /// Says whether there was a result to delete. Its corrupt files go too, or no run would replace them.
    pub async fn delete_result(&self, instance: &Instance, action: Digest) -> Result<bool> {
        if let Some(result) = self.result(instance, action, |_| true).await? {
            self.verify(instance, self.files_of(instance, action.function, &result).await?).await?;
        }
        self.remove(Key::result(instance, &action)).await
    }

    /// Copies the small blobs that `wanted` names into `result`, as far as one reply has room.
    pub async fn inline(
        &self,
        instance: &Instance,
        function: DigestFunction,
        result: &mut ActionResult,
        wanted: &Inline,
    ) -> Result<()> {
        let mut room = limits::BATCH_BYTES.saturating_sub(result.encoded_len()) as u64;
        let names: std::collections::HashSet<_> = wanted.files.iter().collect();
        let streams = [
            wanted.stdout.then_some((&result.stdout_digest, &mut result.stdout_raw)),
            wanted.stderr.then_some((&result.stderr_digest, &mut result.stderr_raw)),
        ];
        let files = result.output_files.iter_mut().filter(|file| names.contains(&file.path));
        let (mut digests, mut slots) = (Vec::new(), Vec::new());
        for (digest, slot) in
            streams.into_iter().flatten().chain(files.map(|file| (&file.digest, &mut file.contents)))
        {
            if let Ok(digest) = function.parse(digest.as_ref(), "digest")
                && digest.size > 0
                && digest.size + 16 <= room.min(16 * PACKED_BYTES)
            {
                room -= digest.size + 16;
                digests.push(digest);
                slots.push(slot);
            }
        }
        if !digests.is_empty() {
            for (slot, data) in slots.into_iter().zip(self.read(instance, digests).await?) {
                *slot = data.unwrap_or_default();
            }
        }
        Ok(())
    }

    /// Fails with what is missing, unless every blob of `result` is stored.
    pub async fn check_complete(
        &self,
        instance: &Instance,
        function: DigestFunction,
        result: &ActionResult,
    ) -> Result<()> {
        let missing = self.find_missing(instance, self.files_of(instance, function, result).await?).await?;
        if missing.is_empty() { Ok(()) } else { Err(StoreError::Missing(missing)) }
    }

    /// The directories that hold them are checked on the way.
    async fn files_of(
        &self,
        instance: &Instance,
        function: DigestFunction,
        result: &ActionResult,
    ) -> Result<Vec<Digest>> {
        let References { mut files, trees, directories } = References::of(function, result)?;
        for digest in trees {
            let encoded = self.read_message(instance, digest, limits::TREE_BYTES, "the Tree").await?;
            files.extend(blocking(move || directory::files_in_tree(function, &encoded)).await??);
        }
        for digest in directories {
            self.pin_tree(instance, digest).await?;
        }
        Ok(files)
    }
}

impl References {
    fn of(function: DigestFunction, result: &ActionResult) -> Result<Self, Invalid> {
        let mut all = Self::default();
        let optional = |digest: &Option<reapi::Digest>, what| {
            digest.as_ref().map(|digest| function.parse(Some(digest), what)).transpose()
        };
        for file in &result.output_files {
            all.files.push(function.parse(file.digest.as_ref(), "an output file's digest")?);
        }
        all.files.extend(optional(&result.stdout_digest, "stdout_digest")?);
        all.files.extend(optional(&result.stderr_digest, "stderr_digest")?);
        for directory in &result.output_directories {
            all.trees.extend(optional(&directory.tree_digest, "tree_digest")?);
            all.directories.extend(optional(&directory.root_directory_digest, "root_directory_digest")?);
        }
        Ok(all)
    }
}
