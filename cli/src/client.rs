//! Calls the server on behalf of subcommands, and turns its failures into messages and exit codes.

use std::time::Duration;

use anyhow::{Result, anyhow};
use headroom_client::{
    cas::CasError,
    connect::{ConnectArgs, Connection, describe},
};
use headroom_proto::{
    Instance, PoolName,
    v1::{self, admin_client::AdminClient},
};
use tonic::{Code, Response, Status, Streaming};

use crate::{exit::Exit, saved_login::SavedLogin};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
struct ClientArgs {
    #[command(flatten)]
    connect: ConnectArgs,
    /// The instance, as in Bazel's `--remote_instance_name` [default: that of `headroom login`, or the unnamed one]
    #[arg(long, env = "HEADROOM_INSTANCE", value_name = "NAME", global = true)]
    instance: Option<Instance>,
}

/// A subcommand's flags for reaching a server, completed by the user's saved login.
#[derive(Clone)]
pub struct Client {
    pub connect: ConnectArgs,
    /// The user has named this instance.
    instance: Option<Instance>,
    login_instance: Option<Instance>,
    /// This says whether the token is that of a saved login.
    pub is_logged_in: bool,
}

impl clap::Args for Client {
    fn augment_args(command: clap::Command) -> clap::Command {
        ClientArgs::augment_args(command)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        ClientArgs::augment_args_for_update(command)
    }
}

impl clap::FromArgMatches for Client {
    fn from_arg_matches(matches: &clap::ArgMatches) -> Result<Self, clap::Error> {
        let ClientArgs { connect, instance } = ClientArgs::from_arg_matches(matches)?;
        let client = Self::with_saved_login(connect)
            .map_err(|error| clap::Error::raw(clap::error::ErrorKind::Io, format!("{error:#}\n")))?;
        Ok(Self { instance, ..client })
    }

    fn update_from_arg_matches(&mut self, matches: &clap::ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|client| *self = client)
    }
}

impl From<ConnectArgs> for Client {
    fn from(connect: ConnectArgs) -> Self {
        Self { connect, instance: None, login_instance: None, is_logged_in: false }
    }
}

impl Client {
    /// Completes `connect` with the user's saved login, if there is one. This call blocks.
    pub fn with_saved_login(mut connect: ConnectArgs) -> Result<Self> {
        let login = SavedLogin::apply(&mut connect)?;
        let login_instance = login.as_ref().map(|login| login.instance.parse()).transpose()?;
        Ok(Self { connect, instance: None, login_instance, is_logged_in: login.is_some() })
    }

    pub fn instance(&self) -> String {
        self.instance.clone().or(self.login_instance.clone()).unwrap_or_default().as_str().into()
    }

    /// Returns the instance, if it comes from the flag or its variable.
    pub fn named_instance(&self) -> Option<String> {
        self.instance.as_ref().map(|instance| instance.as_str().into())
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
        self.list_service(AdminClient::new, call).await
    }

    /// Does the same as [`Self::list`], with the service whose client `new` makes.
    pub async fn list_service<S, T>(
        &self,
        new: fn(Connection) -> S,
        call: impl AsyncFnOnce(&mut S) -> Result<Response<Streaming<T>>, Status>,
    ) -> Result<Vec<T>> {
        let list = async |service: &mut S| {
            let (mut stream, mut all) = (call(service).await?.into_inner(), Vec::new());
            while let Some(item) = stream.message().await? {
                all.push(item);
            }
            Ok(Response::new(all))
        };
        self.call_service(new, list).await
    }

    /// Makes one call to the Admin service, and fails if it takes longer than [`CALL_TIMEOUT`].
    pub async fn call<T>(
        &self,
        call: impl AsyncFnOnce(&mut AdminClient<Connection>) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        self.call_service(AdminClient::new, call).await
    }

    /// Does the same as [`Self::call`], with the service whose client `new` makes.
    pub async fn call_service<S, T>(
        &self,
        new: fn(Connection) -> S,
        call: impl AsyncFnOnce(&mut S) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        let mut service = new(self.connection().await?);
        let reply = tokio::time::timeout(CALL_TIMEOUT, call(&mut service)).await;
        let reply = reply.unwrap_or_else(|_| Err(Status::unavailable("it does not answer")));
        reply.map(Response::into_inner).map_err(|status| self.status_error(&status))
    }

    /// Does the same as [`Self::status_error`] for a failed transfer.
    pub fn cas_error(&self, error: CasError) -> anyhow::Error {
        match error {
            CasError::Rpc(status) => self.status_error(&status),
            CasError::Io(error) => error.into(),
            error @ CasError::Missing(_) => error.into(),
        }
    }

    /// Converts the status of a failed call to an error that has advice and an exit code.
    pub fn status_error(&self, status: &Status) -> anyhow::Error {
        let (url, why) = (self.connect.url(), describe(status));
        match status.code() {
            // Only a status that the server has sent comes with headers.
            Code::Unavailable if !status.metadata().is_empty() => Exit::Unreachable.error(why),
            Code::Unavailable | Code::Unknown if why.contains("certificate") || why.contains("TLS") => {
                Exit::Unreachable.error(format!("cannot reach {url}: {why}"))
            }
            Code::Unavailable | Code::Unknown | Code::Cancelled if self.is_logged_in => Exit::Unreachable.error(format!(
                "cannot reach {url}, where you are logged in: {why}. Try again, or name another server with --server"
            )),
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
