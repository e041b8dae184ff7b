//! Farms on either kind of store.

use std::{
    process::Command,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{Client, Farm, output_of, services::Service, tool, until};

/// A database and a bucket of one farm's own. Tests that run together share the services.
#[derive(Clone)]
pub struct Backing {
    services: Arc<(Service, Service)>,
    /// The name of the database, and the prefix in the bucket.
    name: String,
    prefix: String,
    /// Another PostgreSQL, which has the database in place of the usual one.
    snapshot: Option<Arc<Service>>,
}

impl Backing {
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

    pub fn dump(&self) -> String {
        output_of(
            Command::new(format!("{}/bin/pg_dump", tool("postgresql"))).args(["--no-owner", &self.url()]),
        )
    }

    /// Makes a new database from `dump`, which names the same place in the bucket.
    pub fn restore(&self, dump: &str) -> Self {
        let (restored, file) =
            (Self { prefix: self.prefix.clone(), ..Self::new() }, tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&file, dump).unwrap();
        let mut psql = Command::new(format!("{}/bin/psql", tool("postgresql")));
        output_of(psql.args(["-X", "-vON_ERROR_STOP=1", &restored.url(), "-f"]).arg(file.path()));
        restored
    }

    /// Starts another PostgreSQL on a copy of this one's files.
    pub fn snapshot(&self) -> Self {
        let (dir, mut copy) =
            (tempfile::tempdir().unwrap(), Command::new(format!("{}/bin/pg_basebackup", tool("postgresql"))));
        output_of(
            copy.args(["--checkpoint=fast", "--no-sync", "-d", &self.url(), "-D"])
                .arg(dir.path().join("data")),
        );
        Self { snapshot: Some(Arc::new(Service::start_in(dir, "postgresql", 1))), ..self.clone() }
    }

    /// Gives the path in the bucket of the farm's object `name`.
    pub fn object(&self, name: &str) -> String {
        format!("/{}/{}/{name}", self.prefix, self.sql("SELECT id FROM headroom_farm"))
    }

    fn url(&self) -> String {
        format!("postgresql://headroom:secret@{}/{}", self.addresses()[0], self.name)
    }

    /// Of the database, and of the bucket.
    pub fn addresses(&self) -> [&str; 2] {
        [&self.snapshot.as_deref().unwrap_or(&self.services.0).address, &self.services.1.address]
    }

    /// What a server needs, if it reaches the services at these addresses.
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

    pub fn variables(&self) -> Vec<(String, String)> {
        self.variables_for(self.addresses())
    }

    /// One more server.
    pub fn server(&self, arguments: &str, config: &str) -> Farm {
        let mut farm = Farm::start_with(self.variables(), "", arguments, config);
        farm.backing = Some(self.clone());
        farm
    }

    /// The scheduler's address, or nothing.
    pub fn scheduler(&self) -> String {
        self.sql("SELECT url FROM headroom_scheduler WHERE expires > now()")
    }

    /// Ends the scheduler's term, and makes its renewals hang. So only the fences stop it, until its lease runs out.
    pub fn depose_unheard(&self) {
        self.sql(
            "CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(60); RETURN NULL; END';
             UPDATE headroom_scheduler SET epoch = epoch + 1, expires = 'infinity', url = '';
             CREATE TRIGGER hang BEFORE UPDATE ON headroom_scheduler EXECUTE FUNCTION hang()",
        );
    }

    /// Two servers, of which the first is the scheduler.
    pub fn pair(&self, start: impl Fn() -> Farm) -> (Farm, Farm) {
        let first = start();
        while self.scheduler() != first.url {
            std::thread::yield_now();
        }
        (first, start())
    }

    pub fn sql(&self, statement: &str) -> String {
        output_of(Command::new(format!("{}/bin/psql", tool("postgresql"))).args([
            "-XAtc",
            statement,
            &self.url(),
        ]))
    }

    /// A request to the bucket, with curl's arguments.
    pub fn s3(&self, path: &str, arguments: &[&str]) -> String {
        let mut curl = Command::new(tool("curl"));
        curl.args("-q -sS --fail --noproxy * --aws-sigv4 aws:amz:us-east-1:s3 -u headroom:secret -H x-amz-content-sha256:UNSIGNED-PAYLOAD".split(' '));
        output_of(curl.args(arguments).arg(format!("http://{}/farm{path}", self.addresses()[1])))
    }

    /// The paths of the farm's objects, less its marker and the record of its owner.
    pub fn objects(&self) -> Vec<String> {
        let listing = self.s3(&format!("?list-type=2&prefix={}%2F", self.prefix), &[]);
        let keys = listing.split("<Key>").skip(1).map(|rest| format!("/{}", rest.split_once('<').unwrap().0));
        keys.filter(|key| !key.ends_with("FORMAT") && !key.ends_with("OWNER")).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum BackEnd {
    Embedded,
    Shared,
}

impl BackEnd {
    /// With a shared store the test talks to a server that is not the scheduler. That one is its first companion.
    pub fn start(self, arguments: &str, config: &str) -> Farm {
        if self == Self::Embedded {
            return Farm::start(arguments, config);
        }
        let backing = Backing::new();
        let (scheduler, mut farm) = backing.pair(|| backing.server(arguments, config));
        farm.take_along(scheduler);
        farm
    }

    pub fn server(self, config: &str) -> Farm {
        self.start("server", config)
    }

    pub async fn with_worker(self) -> Farm {
        let mut farm = self.server("");
        let worker = farm.worker("local", "--slots 4 --memory 4G").await;
        farm.companions.insert(0, worker);
        farm
    }

    pub fn limit_flag(self) -> &'static str {
        if self == Self::Embedded { "--max-size" } else { "--bucket-size" }
    }

    pub fn limited(self, size: &str, config: &str) -> Farm {
        self.start(&format!("server {} {size}", self.limit_flag()), config)
    }

    /// A shared store evicts just after a write, and an embedded one before it.
    pub async fn settle(self, client: &Client) {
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
