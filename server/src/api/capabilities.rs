//! The Capabilities service.

use headroom_proto::{
    DigestFunction, chunking, limits,
    reapi::{
        self, capabilities_server::Capabilities, compressor, priority_capabilities::PriorityRange,
        symlink_absolute_path_strategy,
    },
    semver::SemVer,
};
use tonic::{Request, Response};

use super::{Api, Reply, caller_and_message};
use crate::auth::Permission;

#[tonic::async_trait]
impl Capabilities for Api {
    async fn get_capabilities(
        &self,
        request: Request<reapi::GetCapabilitiesRequest>,
    ) -> Reply<reapi::ServerCapabilities> {
        let (caller, request) = caller_and_message(request)?;
        let instance = self.instance(&caller, Permission::ReadBlobs, &request.instance_name).await?;
        let version = |minor| Some(SemVer { major: 2, minor, ..Default::default() });
        let functions = DigestFunction::ALL.map(DigestFunction::to_wire).to_vec();
        let zstd = vec![compressor::Value::Zstd.into()];
        let any_priority = reapi::PriorityCapabilities {
            priorities: vec![PriorityRange { min_priority: i32::MIN, max_priority: i32::MAX }],
        };
        Ok(Response::new(reapi::ServerCapabilities {
            cache_capabilities: Some(reapi::CacheCapabilities {
                digest_functions: functions.clone(),
                action_cache_update_capabilities: Some(reapi::ActionCacheUpdateCapabilities {
                    update_enabled: caller.may(Permission::Write, instance.as_str()),
                }),
                cache_priority_capabilities: Some(any_priority.clone()),
                max_batch_total_size_bytes: limits::MAX_BATCH_BYTES.try_into().unwrap_or_default(),
                max_cas_blob_size_bytes: self.store.max_blob_size(&instance).cast_signed(),
                symlink_absolute_path_strategy: symlink_absolute_path_strategy::Value::Allowed.into(),
                supported_compressors: zstd.clone(),
                supported_batch_update_compressors: zstd,
                split_blob_support: true,
                splice_blob_support: true,
                fast_cdc_2020_params: Some(reapi::FastCdc2020Params {
                    avg_chunk_size_bytes: chunking::AVERAGE_CHUNK_BYTES as u64,
                    seed: 0,
                }),
                ..Default::default()
            }),
            execution_capabilities: Some(reapi::ExecutionCapabilities {
                digest_function: DigestFunction::Sha256.to_wire(),
                digest_functions: functions,
                // Execution is enabled even for a caller who may not use it, since Execute then says why, and Bazel
                // would not.
                exec_enabled: true,
                execution_priority_capabilities: Some(any_priority),
                ..Default::default()
            }),
            deprecated_api_version: None,
            // Bazel 6 and 7 speak only 2.0.
            low_api_version: version(0),
            high_api_version: version(3),
        }))
    }
}
