//! Finding out which sandbox works on this host, by running this program in each.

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
    facts::{Probe, Roots, Software, Survey},
    sys::{disk, user::ActionUser},
    work_dir::WorkDir,
};

pub struct Setup {
    pub sandbox: Option<Arc<Sandbox>>,
    pub layout: Layout,
    /// The files that an action uses can be traced.
    pub can_trace: bool,
    /// What the operator should know.
    pub warnings: Vec<String>,
}

impl Setup {
    pub fn name(&self) -> &'static str {
        self.sandbox.as_ref().map_or("none", |sandbox| sandbox.kind.name())
    }
}

/// What every kind of sandbox is made from.
struct Materials {
    config: SandboxConfig,
    /// The root directory of the image, if there is one, and its name.
    image: Option<(PathBuf, String)>,
    /// Its `shown` includes the exposed paths other than `devices`.
    software: Software,
    devices: Vec<PathBuf>,
    user: Option<ActionUser>,
    account: Account,
    /// How to have AppArmor allow user namespaces, if it forbids them.
    cure: Option<String>,
}

impl Materials {
    /// An image that is a file is unpacked in `dir`. This blocks.
    fn gather(config: SandboxConfig, probe: &Probe, roots: Roots, dir: &Path) -> Result<Self, Invalid> {
        let image = config.image.as_ref().map(|image| open_image(image, dir)).transpose()?;
        let (own, user) = (Account::look_up(None), ActionUser::choose(config.action_user.as_deref())?);
        let homes: Vec<_> = std::env::home_dir().into_iter().chain([own.home]).collect();
        let mut software = match config.choice {
            _ if image.is_some() => Software::default(),
            // The search logs what actions cannot see, and these see everything.
            Choice::None => with_default(NoSubscriber::new(), || roots.find(&homes, &own.user)),
            _ => roots.find(&homes, &own.user),
        };
        let (devices, files): (Vec<_>, Vec<_>) =
            config.expose.iter().cloned().partition(|path| path.starts_with("/dev") && !path.is_dir());
        software.private = software.private.sparing(&files);
        software.shown.extend(files);
        let cure = std::env::current_exe().ok().and_then(|program| apparmor::cure(probe, &program));
        Ok(Self { config, image, software, devices, user, account: Account::look_up(user), cure })
    }

    fn image_root(&self) -> Option<&Path> {
        self.image.as_ref().map(|(root, _)| root.as_path())
    }

    /// Lists the worker's and the server's own files. Other farms' are in the default place, unless they were moved.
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

/// With an image, this also replaces what `survey` says of the host's software. It may move `work_dir`.
pub async fn set_up(
    config: &SandboxConfig,
    survey: &mut Survey,
    work_dir: &mut WorkDir,
) -> Result<Setup, Invalid> {
    let needs_sandbox =
        [("--image", config.image.is_some()), ("--action-user", config.action_user.is_some())];
    if let Some((flag, _)) =
        needs_sandbox.iter().find(|(_, is_given)| *is_given && config.choice == Choice::None)
    {
        return Err(invalid!("{flag} needs a sandbox. Leave out --sandbox none"));
    }
    let (settings, roots, dir) = (config.clone(), survey.software.clone(), work_dir.path().join("sandbox"));
    let probe = survey.probe.clone();
    let materials = blocking(move || Materials::gather(settings, &probe, roots, &dir));
    let materials = materials.await.map_err(|error| invalid!("cannot start: {error}"))??;
    let mut warnings = Vec::new();
    let sandbox = match config.choice {
        Choice::None => None,
        Choice::Auto => Some(choose(Kind::VARIANTS, &materials, work_dir, &mut warnings).await?),
        Choice::Only(kind) => Some(choose(&[kind], &materials, work_dir, &mut warnings).await?),
    };
    if let (Some(sandbox), Some((_, name))) = (&sandbox, &materials.image) {
        let report = self_test::survey(sandbox, survey.probe.env.clone()).await;
        let report = report.map_err(|error| invalid!("cannot look into the image: {error}"))?;
        survey.move_into(name, &report)?;
    }
    warnings.extend(closed_devices(survey, sandbox.as_ref().and_then(|sandbox| sandbox.user)));
    let layout = tokio::task::block_in_place(|| {
        let own = [&config.secrets[..], &[work_dir.path().into()]].concat();
        Layout::new(sandbox.clone(), &materials.software, materials.image_root(), &own)
    });
    // Apptainer's own processes would be traced too, and their signals would disturb every run.
    let can_trace = sandbox.as_ref().is_none_or(|sandbox| sandbox.kind != Kind::Apptainer)
        && self_test::can_trace(sandbox.as_deref(), work_dir.path(), layout.tracing(false)).await;
    if !can_trace {
        tracing::info!(
            "actions cannot be traced here, so any change to the worker's software retires its results"
        );
    }
    Ok(Setup { sandbox, layout, can_trace, warnings })
}

/// Takes the first of `kinds` that works.
async fn choose(
    kinds: &[Kind],
    materials: &Materials,
    work_dir: &mut WorkDir,
    warnings: &mut Vec<String>,
) -> Result<Arc<Sandbox>, Invalid> {
    let mut obstacles = Vec::new();
    let cure =
        materials.cure.as_deref().unwrap_or("Allow user namespaces, or install bubblewrap or Apptainer.");
    for &kind in kinds {
        let sandbox = match try_kind(kind, materials, work_dir).await {
            Ok(sandbox) => sandbox,
            Err(error) => {
                obstacles.push(format!("{}: {error}", kind.name()));
                continue;
            }
        };
        let (user, inputs) =
            (&materials.account.user, if sandbox.has_overlay { "overlays" } else { "copies" });
        tracing::info!("actions run in {} as {user}, and their inputs are {inputs}", kind.name());
        if kind == Kind::Landlock && !obstacles.is_empty() {
            warnings.push(format!(
                "only Landlock works here, so actions can open no socket and cannot write to /tmp ({}). {cure}",
                obstacles.join("; ")
            ));
        }
        return Ok(Arc::new(sandbox));
    }
    Err(invalid!(
        "no sandbox works here ({}). A worker with --sandbox none would let actions do all that this user can. {cure}",
        obstacles.join("; ")
    ))
}

/// Tries a kind of sandbox with overlays, and then without.
async fn try_kind(kind: Kind, materials: &Materials, work_dir: &mut WorkDir) -> io::Result<Sandbox> {
    let mut sandbox = tokio::task::block_in_place(|| {
        if let Some(user) = materials.user.filter(|_| !kind.has_mounts()) {
            work_dir.open_to(user, materials.config.is_work_dir_chosen)?;
        }
        assemble(kind, materials, work_dir.path())
    })?;
    if materials.config.overlay && kind.has_mounts() {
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
fn closed_devices(survey: &Survey, user: Option<ActionUser>) -> Vec<String> {
    let is_closed = |node: &&PathBuf| {
        let is_open = |found: fs::Metadata| found.mode() & if found.gid() == 0 { 0o006 } else { 0o066 } != 0;
        user.is_some_and(|user| node.metadata().is_ok_and(|found| found.uid() != user.uid && !is_open(found)))
    };
    let nodes = survey.gpus.iter().chain(&survey.tpu_chips).filter_map(|device| device.node.as_ref());
    let warning = |node: &PathBuf| {
        format!(
            "only root may open {}, and actions do not run as root. Give it a group, or the mode 666.",
            node.display()
        )
    };
    nodes.filter(is_closed).map(warning).collect()
}

/// Returns its root directory, and the value of the fact `image`. This blocks.
fn open_image(image: &Path, dir: &Path) -> Result<(PathBuf, String), Invalid> {
    let failed = |why: &dyn std::fmt::Display| invalid!("cannot use --image {}: {why}", image.display());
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
    external::unpack(&apptainer, &path, &dir.join("image"), dir).map_err(|why| failed(&why))?;
    Ok((dir.join("image"), format!("{name}@{}", digest.short(12))))
}

/// This blocks.
fn assemble(kind: Kind, materials: &Materials, work_dir: &Path) -> io::Result<Sandbox> {
    let (Materials { config, software, user, account, .. }, image) = (materials, materials.image_root());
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
        private.guard_system_files(image.unwrap_or(Path::new("/")));
    }
    let (secrets, devices) = (materials.secrets(work_dir), materials.devices.clone());
    let kit_place = if kind.has_mounts() { runtime_bundle::PLACE.into() } else { dir.join("kit") };
    let kit = runtime_bundle::assemble(&dir.join("kit"), &kit_place)?;
    let mut view = View::new(image, &software.shown)?;
    let home = view.make_room_for_home(&account.home, image.is_some());
    let account_files = account.complete_files(&view, &dir)?;
    let (has_overlay, user) = (false, *user);
    Ok(Sandbox {
        kind,
        has_overlay,
        user,
        program,
        dir,
        kit,
        view,
        home,
        account_files,
        secrets,
        private,
        devices,
    })
}
