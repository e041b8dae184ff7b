//! Answers a request for a blob: from the instance, from the archives, or else by downloading it once.

use std::{
    sync::{Arc, Weak},
    time::{Instant, SystemTime},
};

use headroom_proto::{Digest, DigestFunction, Instance, google::protobuf::Timestamp, wire};
use headroom_store::StoreError;
use headroom_support::text;
use tokio::sync::Mutex;
use url::Url;

use super::{
    AssetError, AssetRequest, Assets, Content, Kind, MAX_WAITING,
    archives::Archive,
    associations::{self, Name},
    checksum::Checksum,
    download::{check_allowed, download, shown},
    spool::Spool,
};

/// The caller of a fetch.
#[derive(Clone)]
pub struct Fetcher {
    pub user: Arc<str>,
    /// The caller may upload to the instance, and so may have the server store files there or download them.
    pub may_upload: bool,
    /// The caller only reads the blob with ByteStream, which finds archives too. So no copy in the instance is needed.
    pub only_reads: bool,
}

/// A blob or a directory that a fetch has found.
pub struct Fetched {
    pub uri: String,
    pub digest: Digest,
    pub expires_at: Option<Timestamp>,
}

/// The way in which the last download of a file failed.
pub struct Failure {
    uris: Vec<String>,
    at: Instant,
    error: AssetError,
}

impl Assets {
    /// Returns the blob that `request` names. What the instance stored before `oldest` is not accepted.
    pub async fn fetch_blob(
        self: Arc<Self>,
        caller: Fetcher,
        request: AssetRequest,
        oldest: Option<Timestamp>,
    ) -> Result<Fetched, AssetError> {
        let (asked_at, began) = (wire::timestamp(SystemTime::now()), Instant::now());
        if let Some(found) = self.find_stored(&caller, &request, oldest).await? {
            return Ok(found);
        }
        request.check_is_download()?;
        // BuildStream asks for its artifacts by URN, and takes any other answer than this for a failure.
        if request.uris.iter().all(|uri| Url::parse(uri).map_or(true, |url| url.scheme() == "urn")) {
            return Err(AssetError::NotFound(
                "nothing has been pushed under those URIs, and none is a URL".into(),
            ));
        } else if !caller.may_upload {
            return Err(AssetError::Denied(
                "the farm does not have that file, and fetching it takes the role execute".into(),
            ));
        } else if request.has_headers && request.checksum.is_none() {
            return Err(AssetError::Denied(
                "the farm sends no headers for a client, so it needs a checksum for such a download".into(),
            ));
        }
        let permit = self.waiting.clone().try_acquire_owned();
        let permit = permit.map_err(|_| {
            AssetError::LimitReached(format!("{MAX_WAITING} downloads are waiting. Try again"))
        })?;
        // The download goes on if the client gives up, so that the client's next try finds the file.
        let fetch = tokio::spawn(async move {
            let (_permit, mut last_failure) = (permit, self.file_lock(&request).lock_owned().await);
            // A file that has arrived while this request waited is as fresh as a second download would be. A failure is too.
            if let Some(found) = self.find_stored(&caller, &request, Some(asked_at)).await? {
                return Ok(found);
            } else if let Some(failure) =
                last_failure.as_ref().filter(|failure| failure.at > began && failure.uris == request.uris)
            {
                return Err(failure.error.repeat());
            }
            let fetched = self.download_first(&caller, &request).await;
            // A failure of the store may be that of this caller's quota.
            *last_failure = fetched
                .as_ref()
                .err()
                .filter(|error| !matches!(error, AssetError::Store(_)))
                .map(|error| Failure { uris: request.uris, at: Instant::now(), error: error.repeat() });
            fetched
        });
        fetch.await.map_err(std::io::Error::other)?
    }

    fn file_lock(&self, request: &AssetRequest) -> Arc<Mutex<Option<Failure>>> {
        let name = request.checksum.as_ref().map_or_else(
            || format!("{} {}", request.instance.as_str(), request.uris[0]),
            ToString::to_string,
        );
        let mut locks = self.file_locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(&name).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(name, Arc::downgrade(&lock));
        lock
    }

    async fn find_stored(
        &self,
        caller: &Fetcher,
        request: &AssetRequest,
        oldest: Option<Timestamp>,
    ) -> Result<Option<Fetched>, AssetError> {
        if let Some(checksum) = request.checksum.as_ref().filter(|_| request.check_is_download().is_ok())
            && let Some(archive) = self.archives.find(checksum).await?
        {
            return self.hand_over(&archive, caller, request, &request.uris[0]).await.map(Some);
        }
        Ok(self.find_associated(request, Kind::Blob, oldest).await?)
    }

    /// Makes `archive` readable for the caller under the caller's digest function.
    async fn hand_over(
        &self,
        archive: &Archive,
        caller: &Fetcher,
        request: &AssetRequest,
        uri: &str,
    ) -> Result<Fetched, AssetError> {
        let digest = archive.digest_by(request.function)?;
        let is_readable =
            request.function == DigestFunction::Sha256 && (caller.only_reads || !caller.may_upload);
        if !is_readable && !self.store.contains(&request.instance, digest).await? {
            if !caller.may_upload {
                return Err(AssetError::Denied(
                    "fetching with a digest function other than SHA-256 takes the role execute".into(),
                ));
            }
            let reader =
                self.store.reader(&Instance::archives(), archive.digest).await?.ok_or(StoreError::Corrupt)?;
            self.store.upload(&request.instance, digest)?.copy_from(&reader).await?;
        }
        Ok(Fetched { uri: uri.into(), digest, expires_at: None })
    }

    /// Tries the URIs in turn. The error is of the kind of the last that was allowed, and tells of them all.
    async fn download_first(&self, caller: &Fetcher, request: &AssetRequest) -> Result<Fetched, AssetError> {
        let (config, mut reasons, mut failure) = (self.config.get(), Vec::new(), None);
        for name in request.names(Kind::Blob) {
            let Ok(url) = Url::parse(name.uri) else { continue };
            if let Err(refusal) = check_allowed(&config, &url) {
                reasons.push(format!("{}: {refusal}", shown(&url)));
                failure.get_or_insert(refusal);
                continue;
            }
            let _permit = self.transfers.acquire().await;
            let checked = download(&config, &url, self.spool_directory.clone()).await.and_then(|file| {
                let wanted = request.checksum.as_ref();
                wanted
                    .map_or(Ok(()), |wanted| wanted.check(&file.checksums))
                    .map_err(AssetError::WrongChecksum)
                    .map(|()| file)
            });
            match checked {
                Ok(file) => return self.keep(&file, &url, &name, caller, request).await,
                Err(error @ AssetError::Store(_)) => return Err(error),
                Err(error) => reasons.push(format!("{}: {}", shown(&url), failure.insert(error))),
            }
        }
        let failure = failure.unwrap_or_else(|| AssetError::NotFound("no URI is a URL".into()));
        Err(failure.map_text(|only| {
            if reasons.is_empty() { only.into() } else { text::shortened(&reasons.join("; "), 2000).into() }
        }))
    }

    /// Stores a file that has come from `url`.
    async fn keep(
        &self,
        file: &Spool,
        url: &Url,
        name: &Name<'_>,
        caller: &Fetcher,
        request: &AssetRequest,
    ) -> Result<Fetched, AssetError> {
        tracing::info!("downloaded {} for {:?}", shown(url), caller.user);
        // A query may be a secret, as in a signed URL, and then the file is not for the other tenants.
        if request.checksum.as_ref().is_some_and(Checksum::is_strong) && url.query().is_none() {
            match self.archives.add(file, &shown(url), &caller.user, self.max_size()).await {
                Ok(archive) => return self.hand_over(&archive, caller, request, name.uri).await,
                Err(AssetError::LimitReached(why)) => {
                    tracing::warn!("{} is only cached, since {why}", shown(url));
                }
                Err(error) => return Err(error),
            }
        }
        let digest = file.store(&self.store, &request.instance, request.function).await?;
        let content = Content { blobs: vec![digest.to_wire()], ..Content::default() };
        associations::put(&self.store, &request.instance, name, content).await?;
        Ok(Fetched { uri: name.uri.into(), digest, expires_at: None })
    }
}
