//! Finds out which sandbox works on this host, by running this program in each kind.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use headroom_proto::{DigestFunction, Invalid, invalid};
use headroom_support::{blocking, dirs};
use strum::VariantArray;
use tracing::subscriber::{NoSubscriber, with_default};

use super::{
    Choice, Kind, Layout, Sandbox, SandboxConfig, View, account::Account, apparmor, external, runtime_bundle,
    self_test,
};
use crate::{
    facts::{HostInfo, Probe, SearchRoots, Software},
    sys::{disk, user::ActionUser},
    work_dir::WorkDir,
};

pub struct Setup {
    pub sandbox: Option<Arc<Sandbox>>,
    pub layout: Layout,
    /// This says whether the files that an action uses can be traced.
    pub can_trace: bool,
    /// The warnings for the operator.
    pub warnings: Vec<String>,
}

impl Setup {
    pub fn name(&self) -> &'static str {
        self.sandbox.as_ref().map_or("none", |sandbox| sandbox.kind.name())
    }
}

/// The settings and findings from which every kind of sandbox is built.
struct SetupContext {
    config: SandboxConfig,
    /// The root directory of the image, if there is one, and its name.
    image: Option<(PathBuf, String)>,
    /// The software to show, which includes the exposed paths other than `devices`.
    software: Software,
    devices: Vec<PathBuf>,
    user: Option<ActionUser>,
    account: Account,
    /// The instructions for having AppArmor allow user namespaces, if it forbids them.
    userns_hint: Option<String>,
}

impl SetupContext {
    /// Looks up the actions' user and searches for the software. An image that is a file is unpacked in `dir`. This
    /// blocks.
    fn collect(
        config: SandboxConfig,
        probe: &Probe,
        roots: SearchRoots,
        dir: &Path,
    ) -> Result<Self, Invalid> {
        let image = config.image.as_ref().map(|image| open_image(image, dir)).transpose()?;
        let (own, user) = (Account::look_up(None), ActionUser::choose(config.action_user.as_deref())?);
        let homes: Vec<_> = std::env::home_dir().into_iter().chain([own.home]).collect();
        let mut software = match config.choice {
            _ if image.is_some() => Software::default(),
            // The search logs what actions cannot see, and actions with no sandbox see everything.
            Choice::None => with_default(NoSubscriber::new(), || roots.find(&homes, &own.user)),
            _ => roots.find(&homes, &own.user),
        };
        let (devices, files): (Vec<_>, Vec<_>) =
            config.expose.iter().cloned().partition(|path| path.starts_with("/dev") && !path.is_dir());
        software.private = software.private.with_exposed(&files);
        software.visible.extend(files);
        let userns_hint =
            std::env::current_exe().ok().and_then(|program| apparmor::userns_hint(probe, &program));
        Ok(Self { config, image, software, devices, user, account: Account::look_up(user), userns_hint })
    }

    fn image_root(&self) -> Option<&Path> {
        self.image.as_ref().map(|(root, _)| root.as_path())
    }

    /// Lists the worker's and the server's own files, and the default directory, where other farms keep theirs unless
    /// they were moved.
    fn secrets(&self, work_dir: &Path) -> Vec<PathBuf> {
        self.config
            .secrets
            .iter()
            .cloned()
            .chain([work_dir.into()])
            .chain(dirs::default_base().ok())
            .collect()
    }
}

/// Chooses a sandbox that works, and finds out whether actions can be traced in it. With an image, this also replaces
/// what `host_info` says of the host's software. It may move `work_dir`.
pub async fn set_up(
    config: &SandboxConfig,
    host_info: &mut HostInfo,
    work_dir: &mut WorkDir,
) -> Result<Setup, Invalid> {
    let needs_sandbox =
        [("--image", config.image.is_some()), ("--action-user", config.action_user.is_some())];
    if let Some((flag, _)) =
        needs_sandbox.iter().find(|(_, is_given)| *is_given && config.choice == Choice::None)
    {
        return Err(invalid!("{flag} needs a sandbox. Leave out --sandbox none"));
    }
    let (settings, roots, dir) =
        (config.clone(), host_info.software.clone(), work_dir.path().join("sandbox"));
    let probe = host_info.probe.clone();
    let context = blocking(move || SetupContext::collect(settings, &probe, roots, &dir));
    let context = context.await.map_err(|error| invalid!("cannot start: {error}"))??;
    let mut warnings = Vec::new();
    let sandbox = match config.choice {
        Choice::None => None,
        Choice::Auto => Some(choose(Kind::VARIANTS, &context, work_dir, &mut warnings).await?),
        Choice::Only(kind) => Some(choose(&[kind], &context, work_dir, &mut warnings).await?),
    };
    if let (Some(sandbox), Some((_, name))) = (&sandbox, &context.image) {
        let report = self_test::inspect_image(sandbox, host_info.probe.env.clone()).await;
        let report = report.map_err(|error| invalid!("cannot look into the image: {error}"))?;
        host_info.apply_image_report(name, &report)?;
    }
    warnings
        .extend(inaccessible_device_warnings(host_info, sandbox.as_ref().and_then(|sandbox| sandbox.user)));
    let layout = tokio::task::block_in_place(|| {
        let own = [&config.secrets[..], &[work_dir.path().into()]].concat();
        Layout::new(sandbox.clone(), &context.software, context.image_root(), &own)
    });
    // Apptainer's own processes would be traced too, and their signals would disturb every run.
    let can_trace = sandbox.as_ref().is_none_or(|sandbox| sandbox.kind != Kind::Apptainer)
        && self_test::can_trace(sandbox.as_deref(), work_dir.path(), layout.trace_config(false)).await;
    if !can_trace {
        tracing::info!(
            "actions cannot be traced here, so any change to the worker's software retires its results"
        );
    }
    Ok(Setup { sandbox, layout, can_trace, warnings })
}

/// Returns a sandbox of the first of `kinds` that works.
async fn choose(
    kinds: &[Kind],
    context: &SetupContext,
    work_dir: &mut WorkDir,
    warnings: &mut Vec<String>,
) -> Result<Arc<Sandbox>, Invalid> {
    let mut errors = Vec::new();
    let userns_hint = context
        .userns_hint
        .as_deref()
        .unwrap_or("Allow user namespaces, or install bubblewrap or Apptainer.");
    for &kind in kinds {
        let sandbox = match try_kind(kind, context, work_dir).await {
            Ok(sandbox) => sandbox,
            Err(error) => {
                errors.push(format!("{}: {error}", kind.name()));
                continue;
            }
        };
        let (user, inputs) = (&context.account.user, if sandbox.has_overlay { "overlays" } else { "copies" });
        tracing::info!("actions run in {} as {user}, and their inputs are {inputs}", kind.name());
        if kind == Kind::Landlock && !errors.is_empty() {
            warnings.push(format!(
                "only Landlock works here, so actions can open no socket and cannot write to /tmp ({}). {userns_hint}",
                errors.join("; ")
            ));
        }
        return Ok(Arc::new(sandbox));
    }
    Err(invalid!(
        "no sandbox works here ({}). A worker with --sandbox none would let actions do all that this user can. {userns_hint}",
        errors.join("; ")
    ))
}

/// Tries a kind of sandbox with overlays, and then without.
async fn try_kind(kind: Kind, context: &SetupContext, work_dir: &mut WorkDir) -> io::Result<Sandbox> {
    let mut sandbox = tokio::task::block_in_place(|| {
        if let Some(user) = context.user.filter(|_| !kind.has_mounts()) {
            work_dir.grant_access(user, context.config.is_work_dir_chosen)?;
        }
        build_sandbox(kind, context, work_dir.path())
    })?;
    if context.config.overlay && kind.has_mounts() {
        sandbox.has_overlay = true;
        match self_test::check(&sandbox).await {
            Ok(()) => return Ok(sandbox),
            Err(error) => tracing::debug!("{} does not work with overlays: {error}", kind.name()),
        }
        sandbox.has_overlay = false;
    }
    self_test::check(&sandbox).await.map(|()| sandbox)
}

/// Warns of each GPU or TPU chip that only root may open.
fn inaccessible_device_warnings(host_info: &HostInfo, user: Option<ActionUser>) -> Vec<String> {
    let is_inaccessible = |node: &&PathBuf| {
        let is_accessible =
            |metadata: fs::Metadata| metadata.mode() & if metadata.gid() == 0 { 0o006 } else { 0o066 } != 0;
        user.is_some_and(|user| {
            node.metadata().is_ok_and(|metadata| metadata.uid() != user.uid && !is_accessible(metadata))
        })
    };
    let nodes = host_info.gpus.iter().chain(&host_info.tpu_chips).filter_map(|device| device.node.as_ref());
    let warning = |node: &PathBuf| {
        format!(
            "only root may open {}, and actions do not run as root. Give it a group, or the mode 666.",
            node.display()
        )
    };
    nodes.filter(is_inaccessible).map(warning).collect()
}

/// Returns the image's root directory, and the value of the fact `image`. This blocks.
fn open_image(image: &Path, dir: &Path) -> Result<(PathBuf, String), Invalid> {
    let failed =
        |reason: &dyn std::fmt::Display| invalid!("cannot use --image {}: {reason}", image.display());
    let path = image.canonicalize().map_err(|error| failed(&error))?;
    let name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "-");
    if path.is_dir() {
        let is_root = ["usr", "bin"].iter().any(|part| path.join(part).is_dir());
        return if is_root {
            Ok((path, name))
        } else {
            Err(failed(&"it has no usr or bin, so it is not a root file system"))
        };
    }
    let apptainer = external::find(&["apptainer"]).ok_or_else(|| {
        failed(&"a file needs Apptainer in PATH to unpack it. Install that, or name a directory")
    })?;
    let digest = File::open(&path).and_then(|file| DigestFunction::Blake3.hasher().read_all(file));
    let digest = fs::create_dir_all(dir).and(digest).map_err(|error| failed(&error))?;
    external::unpack(&apptainer, &path, &dir.join("image"), dir).map_err(|reason| failed(&reason))?;
    Ok((dir.join("image"), format!("{name}@{}", digest.short(12))))
}

/// Prepares the files of a sandbox of `kind` in `work_dir`, without testing it. This blocks.
fn build_sandbox(kind: Kind, context: &SetupContext, work_dir: &Path) -> io::Result<Sandbox> {
    let (SetupContext { config, software, user, account, .. }, image) = (context, context.image_root());
    let is_root = rustix::process::geteuid().is_root();
    let program = match kind {
        Kind::Landlock if image.is_some() => return Err(io::Error::other("it cannot run an image")),
        Kind::Namespaces | Kind::Landlock => PathBuf::new(),
        Kind::Bwrap | Kind::Apptainer => {
            external::find(&[kind.name()]).ok_or_else(|| io::Error::other("it is not in PATH"))?
        }
    };
    if kind == Kind::Apptainer && is_root {
        return Err(io::Error::other(
            "it would leave root's powers over /proc to actions, so it is for ordinary users only",
        ));
    }
    let dir = work_dir.join("sandbox");
    disk::make_empty(&dir.join("kit"))?;
    ["empty", "root"].into_iter().try_for_each(|name| fs::create_dir_all(dir.join(name)))?;
    File::create(dir.join("empty-file"))?;
    let mut private = software.private.clone();
    if is_root && user.is_none() && config.action_user.is_none() {
        // The worker cannot change its user, so its actions own /etc/shadow and the host's keys.
        private.add_system_files(image.unwrap_or(Path::new("/")));
    }
    let (secrets, devices) = (context.secrets(work_dir), context.devices.clone());
    let bundle_destination =
        if kind.has_mounts() { runtime_bundle::MOUNT_POINT.into() } else { dir.join("kit") };
    let runtime_bundle = runtime_bundle::create(&dir.join("kit"), &bundle_destination)?;
    let mut view = View::new(image, &software.visible)?;
    let home = view.reserve_home(&account.home, image.is_some());
    let account_files = account.write_etc_files(&view, &dir, |_| true)?;
    let (has_overlay, user) = (false, *user);
    Ok(Sandbox {
        kind,
        has_overlay,
        user,
        program,
        dir,
        runtime_bundle,
        view,
        home,
        account_files,
        secrets,
        private,
        devices,
        account: account.clone(),
        exposed: config.expose.iter().filter(|path| !context.devices.contains(path)).cloned().collect(),
    })
}
