//! Works out what one run of a command sees: the host's software, a container image, or only its own inputs.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use headroom_proto::{Invalid, command::Command, image::SURVEY_COMMAND, invalid, platform::Facts, v1};
use headroom_support::try_blocking;

use super::{Executor, environment::Variables};
use crate::{
    failure::Failure,
    images::Image,
    inputs::StagedRoot,
    run::{Trace, TraceConfig},
    sandbox::{Placement, Sandbox},
};

/// The surroundings of one run.
pub struct Platform {
    pub sandbox: Option<Arc<Sandbox>>,
    pub placement: Placement,
    /// The variables that the command gets unless it sets them itself.
    pub environment: Variables,
    software: Software,
}

/// The source of the programs and libraries that a run uses, beside its inputs.
#[derive(PartialEq, Eq)]
enum Software {
    Host,
    Image,
    None,
}

impl Platform {
    /// Chooses the surroundings of `lease`, whose `staged` inputs the worker finds at `root`.
    pub async fn choose(
        executor: &Executor,
        lease: &v1::Lease,
        image: Option<&Image>,
        staged: &StagedRoot,
        root: &Path,
    ) -> Result<Arc<Self>, Failure> {
        let host = Self {
            sandbox: executor.sandbox.clone(),
            placement: Placement::Usual,
            environment: executor.environment.clone(),
            software: Software::Host,
        };
        let (root, mounts): (PathBuf, _) = (root.into(), lease.input_mounts.clone());
        let platform = if let Some((image, record)) = image.zip(lease.image.as_ref()) {
            let variables = record.environment.iter().filter_map(|variable| variable.split_once('='));
            let environment = variables.map(|(name, value)| (name.into(), value.into())).collect();
            Self { sandbox: Some(image.sandbox.clone()), environment, software: Software::Image, ..host }
        } else if !mounts.is_empty() {
            try_blocking(move || {
                let placement =
                    Placement::with_mounts(require_mounts(host.sandbox.as_ref())?, &root, &mounts)?;
                Ok::<_, Failure>(Self { placement, ..host })
            })
            .await?
        } else if staged.is_root_file_system() {
            try_blocking(move || {
                let placement = Placement::at_root(host.sandbox.as_deref(), &root)?;
                Ok::<_, Failure>(Self {
                    placement,
                    environment: Variables::new(),
                    software: Software::None,
                    ..host
                })
            })
            .await?
        } else {
            host
        };
        Ok(Arc::new(platform))
    }

    /// Returns the program and the arguments that `command` stands for.
    pub fn arguments(&self, command: &Command) -> Vec<String> {
        match &self.sandbox {
            Some(sandbox) if self.software == Software::Image && command.arguments == [SURVEY_COMMAND] => {
                sandbox.survey_command()
            }
            _ => command.arguments.clone(),
        }
    }

    /// Tells the trace which further directories hold the action's own files.
    pub fn adapt_trace(&self, mut config: TraceConfig) -> TraceConfig {
        self.placement.mounted_paths().into_iter().for_each(|dir| config.ownership.add_action_dir(dir));
        config
    }

    /// Returns the part of `trace` that concerns the host's files.
    pub fn on_host(&self, mut trace: Trace) -> Trace {
        if self.software != Software::Host {
            trace.files.clear();
        }
        // A link in an image may lead to an exposed path, which the trace would not show.
        trace.is_partial |= self.software == Software::Image
            && self.sandbox.as_ref().is_some_and(|sandbox| sandbox.exposes_files());
        trace
    }
}

/// Returns the sandbox if it has mounts. The server gives other workers no action that needs them, unless an operator
/// has stated the fact that says so.
pub fn require_mounts(sandbox: Option<&Arc<Sandbox>>) -> Result<&Arc<Sandbox>, Invalid> {
    let sandbox = sandbox.filter(|sandbox| sandbox.kind.has_mounts());
    sandbox.ok_or_else(|| invalid!("it needs a worker whose sandbox is namespaces, bwrap or apptainer"))
}

/// Fails unless an image that has `facts` meets the constraints of `lease`.
pub fn check_image_facts(lease: &v1::Lease, facts: &Facts) -> Result<(), Invalid> {
    let unmet = lease.image_constraints.iter().find(|wanted| !facts.provides(&wanted.name, &wanted.value));
    unmet.map_or(Ok(()), |wanted| {
        let (name, present) = (&wanted.name, facts.get(&wanted.name).unwrap_or("none"));
        Err(invalid!(
            "it asks for {name} {}, and its image has {present}. Change one of the two",
            wanted.value
        ))
    })
}
