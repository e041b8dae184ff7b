//! Calls the server's Admin service on behalf of subcommands, and turns its failures into messages and exit codes.

use std::time::Duration;

use anyhow::{Result, anyhow};
use headroom_client::connect::{ConnectArgs, Connection, describe};
use headroom_proto::{
    Instance, PoolName,
    v1::{self, admin_client::AdminClient},
};
use tonic::{Code, Response, Status, Streaming};

use crate::exit::Exit;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Client {
    #[command(flatten)]
    pub connect: ConnectArgs,
    /// The instance, as in Bazel's `--remote_instance_name`
    #[arg(long, env = "HEADROOM_INSTANCE", value_name = "NAME", global = true)]
    instance: Option<Instance>,
}

impl From<ConnectArgs> for Client {
    fn from(connect: ConnectArgs) -> Self {
        Self { connect, instance: None }
    }
}

impl Client {
    pub fn instance(&self) -> String {
        self.instance.clone().unwrap_or_default().as_str().into()
    }

    pub async fn connection(&self) -> Result<Connection> {
        Ok(self.connect.connect().await?)
    }

    /// Lists every pool, or `only` one.
    pub async fn pools(&self, only: Option<&PoolName>, with_libraries: bool) -> Result<Vec<v1::Pool>> {
        let request =
            v1::ListPoolsRequest { pool: only.map(PoolName::to_string).unwrap_or_default(), with_libraries };
        self.list(async |admin| admin.list_pools(request).await).await
    }

    /// Makes a streaming call, and collects all its messages within [`CALL_TIMEOUT`].
    pub async fn list<T>(
        &self,
        call: impl AsyncFnOnce(&mut AdminClient<Connection>) -> Result<Response<Streaming<T>>, Status>,
    ) -> Result<Vec<T>> {
        let list = async |admin: &mut AdminClient<Connection>| {
            let (mut stream, mut all) = (call(admin).await?.into_inner(), Vec::new());
            while let Some(item) = stream.message().await? {
                all.push(item);
            }
            Ok(Response::new(all))
        };
        self.call(list).await
    }

    /// Makes one call to the Admin service, and fails if it takes longer than [`CALL_TIMEOUT`].
    pub async fn call<T>(
        &self,
        call: impl AsyncFnOnce(&mut AdminClient<Connection>) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        let mut admin = AdminClient::new(self.connection().await?);
        let reply = tokio::time::timeout(CALL_TIMEOUT, call(&mut admin)).await;
        let reply = reply.unwrap_or_else(|_| Err(Status::unavailable("it does not answer")));
        reply.map(Response::into_inner).map_err(|status| self.status_error(&status))
    }

    /// Converts the status of a failed call to an error that has advice and an exit code.
    pub fn status_error(&self, status: &Status) -> anyhow::Error {
        let (url, why) = (self.connect.url(), describe(status));
        match status.code() {
            Code::Unavailable | Code::Unknown if why.contains("certificate") || why.contains("TLS") => {
                Exit::Unreachable.error(format!("cannot reach {url}: {why}"))
            }
            Code::Unavailable | Code::Unknown | Code::Cancelled => {
                Exit::Unreachable.error(format!("cannot reach {url}: {why}. Start a farm there with `headroom up`, or name another with --server"))
            }
            Code::Unimplemented => anyhow!("{url} is not Headroom, or is too old for this command: {why}"),
            Code::Unauthenticated | Code::PermissionDenied => Exit::Denied.error(why),
            Code::NotFound => Exit::NotFound.error(why),
            _ => anyhow!("{why}"),
        }
    }
}

/// Runs a client subcommand to its end on a single-threaded runtime.
pub fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}
