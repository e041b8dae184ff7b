//! Chooses the back end. Nothing else in the crate asks which one is in use, except to migrate between them.

use std::{path::Path, sync::Arc};

use headroom_proto::ByteSize;
use headroom_support::Reloadable;

use crate::{
    blob_store::BlobStore,
    embedded::{EmbeddedConfig, EmbeddedStore},
    error::Result,
    instance_rules::InstanceRules,
    record_store::RecordStore,
    shared::{Connections, Election, SharedConfig, SharedStore},
};

/// The settings of a store.
#[derive(Debug, Clone, Default)]
pub struct StoreConfig {
    /// The most that the data directory may hold. The default is half of what its disk can give, up to 100 GiB.
    pub max_size: Option<ByteSize>,
    /// The settings of instances.
    pub rules: Reloadable<InstanceRules>,
    /// The shared store to use. With one, the data directory is only a cache of its bucket.
    pub shared: Option<SharedConfig>,
}

/// An open back end, seen through its traits.
#[derive(Clone)]
pub struct BackEnd {
    pub blobs: Arc<dyn BlobStore>,
    pub records: Arc<dyn RecordStore>,
    /// The election of a leader, if several servers share the back end.
    pub election: Option<Election>,
}

impl BackEnd {
    /// Opens the back end that `config` names, with `dir` as its data directory.
    pub async fn open(dir: &Path, StoreConfig { max_size, rules, shared }: StoreConfig) -> Result<Self> {
        match shared {
            None => {
                let config = EmbeddedConfig { max_size, rules, is_cache: false };
                Ok(Self::embedded(EmbeddedStore::open_dir(dir, config).await?))
            }
            Some(config) => {
                let connections = Connections::open(&config).await?;
                let cache = EmbeddedStore::open_dir(
                    dir,
                    EmbeddedConfig { max_size, rules: Reloadable::default(), is_cache: true },
                );
                Ok(Self::shared(Arc::new(
                    SharedStore::new(connections, cache, config.max_size, rules).await?,
                )))
            }
        }
    }

    pub fn embedded(store: EmbeddedStore) -> Self {
        let store = Arc::new(store);
        Self { blobs: store.clone(), records: store, election: None }
    }

    pub fn shared(store: Arc<SharedStore>) -> Self {
        Self { blobs: store.clone(), records: Arc::new(store.records()), election: Some(Election(store)) }
    }
}
