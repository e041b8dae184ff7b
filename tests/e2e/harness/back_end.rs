//! Starts farms on the embedded store, or on a shared store in PostgreSQL and S3.

use std::{
    process::Command,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{Client, Farm, output_of, services::Service, tool, until};

/// A shared store for one farm: a database of its own, and a prefix of its own in the bucket.
///
/// Tests that run at the same time share one PostgreSQL and one S3 server.
#[derive(Clone)]
pub struct SharedStore {
    /// The PostgreSQL server and the S3 server.
    services: Arc<(Service, Service)>,
    /// The name of the database.
    name: String,
    /// The farm's prefix in the bucket.
    prefix: String,
    /// Another PostgreSQL server, which holds the database in place of the usual one.
    snapshot: Option<Arc<Service>>,
}

impl SharedStore {
    /// Creates an empty database. Starts PostgreSQL and the S3 server first, unless another test has them running.
    pub fn new() -> Self {
        static RUNNING: Mutex<Weak<(Service, Service)>> = Mutex::new(Weak::new());
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let mut running = RUNNING.lock().unwrap();
        let services = running.upgrade().unwrap_or_else(|| {
            let bucket = std::thread::spawn(|| Service::start("seaweedfs", 8));
            Arc::new((Service::start("postgresql", 1), bucket.join().unwrap()))
        });
        *running = Arc::downgrade(&services);
        let name = format!("farm{}", NEXT.fetch_add(1, Relaxed));
        let first = Self { services, name: "farm".into(), prefix: name.clone(), snapshot: None };
        first.sql(&format!("CREATE DATABASE {name}"));
        Self { name, ..first }
    }

    /// Returns the database's contents as SQL, from `pg_dump`.
    pub fn dump(&self) -> String {
        output_of(
            Command::new(format!("{}/bin/pg_dump", tool("postgresql"))).args(["--no-owner", &self.url()]),
        )
    }

    /// Loads `dump` into a new database, and returns a store that has that database and this store's bucket prefix.
    pub fn restore(&self, dump: &str) -> Self {
        let (restored, file) =
            (Self { prefix: self.prefix.clone(), ..Self::new() }, tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&file, dump).unwrap();
        let mut psql = Command::new(format!("{}/bin/psql", tool("postgresql")));
        output_of(psql.args(["-X", "-vON_ERROR_STOP=1", &restored.url(), "-f"]).arg(file.path()));
        restored
    }

    /// Starts another PostgreSQL server on a copy of this one's files, and returns a store that uses the copy.
    pub fn snapshot(&self) -> Self {
        let (dir, mut copy) =
            (tempfile::tempdir().unwrap(), Command::new(format!("{}/bin/pg_basebackup", tool("postgresql"))));
        output_of(
            copy.args(["--checkpoint=fast", "--no-sync", "-d", &self.url(), "-D"])
                .arg(dir.path().join("data")),
        );
        Self { snapshot: Some(Arc::new(Service::start_in(dir, "postgresql", 1))), ..self.clone() }
    }

    /// Returns the path in the bucket of the farm's object `name`.
    pub fn object(&self, name: &str) -> String {
        format!("/{}/{}/{name}", self.prefix, self.sql("SELECT id FROM headroom_farm"))
    }

    /// Returns the database's URL, with its password.
    fn url(&self) -> String {
        format!("postgresql://headroom:secret@{}/{}", self.addresses()[0], self.name)
    }

    /// Returns the `HOST:PORT` of the database and that of the bucket.
    pub fn addresses(&self) -> [&str; 2] {
        [&self.snapshot.as_deref().unwrap_or(&self.services.0).address, &self.services.1.address]
    }

    /// Returns the environment of a server that reaches the database and the bucket at other addresses, such as those
    /// of a [`Proxy`](super::proxy::Proxy).
    pub fn variables_for(&self, [database, bucket]: [&str; 2]) -> Vec<(String, String)> {
        let all = [
            ("HEADROOM_DATABASE", format!("postgresql://headroom@{database}/{}", self.name)),
            ("PGPASSWORD", "secret".into()),
            ("HEADROOM_BUCKET", format!("s3://farm/{}", self.prefix)),
            ("HEADROOM_S3_ENDPOINT", format!("http://{bucket}")),
            ("AWS_ACCESS_KEY_ID", "headroom".into()),
            ("AWS_SECRET_ACCESS_KEY", "secret".into()),
            ("NO_PROXY", "127.0.0.1".into()),
        ];
        all.map(|(name, value)| (name.into(), value)).into()
    }

    /// Returns the environment variables that make a server use this store.
    pub fn variables(&self) -> Vec<(String, String)> {
        self.variables_for(self.addresses())
    }

    /// Starts one more server on this store. The arguments are those of [`Farm::start`].
    pub fn server(&self, arguments: &str, config: &str) -> Farm {
        let mut farm = Farm::start_with(self.variables(), "", arguments, config);
        farm.shared_store = Some(self.clone());
        farm
    }

    /// Returns the leader's URL, or an empty string if no server holds the lease.
    pub fn leader_url(&self) -> String {
        self.sql("SELECT url FROM headroom_scheduler WHERE expires > now()")
    }

    /// Takes the lease from the leader, and makes its renewals hang so that it does not find out.
    ///
    /// Until the lease runs out by the leader's own clock, only the fencing of its writes stops it.
    pub fn revoke_lease_silently(&self) {
        self.sql(
            "CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(60); RETURN NULL; END';
             UPDATE headroom_scheduler SET epoch = epoch + 1, expires = 'infinity', url = '';
             CREATE TRIGGER hang BEFORE UPDATE ON headroom_scheduler EXECUTE FUNCTION hang()",
        );
    }

    /// Calls `start` twice, and returns the leader and a follower.
    pub fn leader_and_follower(&self, start: impl Fn() -> Farm) -> (Farm, Farm) {
        let first = start();
        while self.leader_url() != first.url {
            std::thread::yield_now();
        }
        (first, start())
    }

    /// Runs `statement` in the database, and returns the rows that `psql` prints, without a header.
    pub fn sql(&self, statement: &str) -> String {
        output_of(Command::new(format!("{}/bin/psql", tool("postgresql"))).args([
            "-XAtc",
            statement,
            &self.url(),
        ]))
    }

    /// Sends a request for `path` to the bucket, and returns the reply's body. `arguments` go to curl.
    pub fn s3(&self, path: &str, arguments: &[&str]) -> String {
        let mut curl = Command::new(tool("curl"));
        curl.args("-q -sS --fail --noproxy * --aws-sigv4 aws:amz:us-east-1:s3 -u headroom:secret -H x-amz-content-sha256:UNSIGNED-PAYLOAD".split(' '));
        output_of(curl.args(arguments).arg(format!("http://{}/farm{path}", self.addresses()[1])))
    }

    /// Lists the paths of the farm's objects in the bucket, apart from its `FORMAT` and `OWNER` objects.
    pub fn objects(&self) -> Vec<String> {
        let listing = self.s3(&format!("?list-type=2&prefix={}%2F", self.prefix), &[]);
        let keys = listing.split("<Key>").skip(1).map(|rest| format!("/{}", rest.split_once('<').unwrap().0));
        keys.filter(|key| !key.ends_with("FORMAT") && !key.ends_with("OWNER")).collect()
    }
}

/// A kind of store. The tests in contract/ run once on each.
#[derive(Clone, Copy, PartialEq)]
pub enum BackEnd {
    /// The store in the server's data directory.
    Embedded,
    /// The store in PostgreSQL and S3.
    Shared,
}

impl BackEnd {
    /// Starts a farm on this kind of store. The arguments are those of [`Farm::start`].
    ///
    /// With a shared store the farm has two servers, and the test talks to the follower. The leader is the first of
    /// the farm's `other_processes`.
    pub fn start(self, arguments: &str, config: &str) -> Farm {
        if self == Self::Embedded {
            return Farm::start(arguments, config);
        }
        let shared_store = SharedStore::new();
        let (leader, mut farm) = shared_store.leader_and_follower(|| shared_store.server(arguments, config));
        farm.keep_alive(leader);
        farm
    }

    /// Starts a farm that has no worker.
    pub fn server(self, config: &str) -> Farm {
        self.start("server", config)
    }

    /// Starts a farm with the worker `local`, which has four slots and 4 GiB.
    pub async fn with_worker(self) -> Farm {
        let mut farm = self.server("");
        let worker = farm.worker("local", "--slots 4 --memory 4G").await;
        farm.other_processes.insert(0, worker);
        farm
    }

    /// Returns the flag that limits the size of this kind of store.
    pub fn limit_flag(self) -> &'static str {
        if self == Self::Embedded { "--max-size" } else { "--bucket-size" }
    }

    /// Starts a farm that has no worker, and whose store holds at most `size`.
    pub fn with_size_limit(self, size: &str, config: &str) -> Farm {
        self.start(&format!("server {} {size}", self.limit_flag()), config)
    }

    /// Waits until eviction has brought the store within its size limit and its quotas.
    ///
    /// A shared store evicts just after a write. An embedded store evicts before it, and so must be within its limits
    /// already.
    pub async fn wait_for_eviction(self, client: &Client) {
        let fits = async || {
            let stats = client
                .admin()
                .get_cache_stats(headroom_proto::v1::GetCacheStatsRequest {})
                .await
                .unwrap()
                .into_inner();
            stats.store.is_some_and(|store| store.used_bytes <= store.max_bytes)
                && stats.instances.iter().all(|own| own.quota_bytes == 0 || own.used_bytes <= own.quota_bytes)
        };
        assert!(self == Self::Shared || fits().await);
        until("the store is within its bounds", fits).await;
    }
}
