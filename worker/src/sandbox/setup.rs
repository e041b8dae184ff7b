//! Finding out which sandbox works on this host, by running this program in each.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use headroom_proto::{DigestFunction, Invalid, invalid, startup::dirs};

use super::{Choice, Kind, ROOT, Sandbox, View, account::Account, apparmor, kit, programs};
use crate::{
    WorkerConfig,
    disk::{self, WorkDir},
    facts::{Software, Survey, inside},
    run::{Launch, OVERLAY, Order, Runner},
    user::{self, ActionUser},
};

/// Looking at an image's compilers can be slow, as it is on the host.
const PATIENCE: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct Setup {
    pub sandbox: Option<Arc<Sandbox>>,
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
    config: WorkerConfig,
    /// The root directory of the image, if there is one.
    image: Option<PathBuf>,
    software: Software,
    user: Option<ActionUser>,
    account: Account,
}

/// With an image, this also replaces what `survey` says of the host's software. It may move `work_dir`.
pub async fn set_up(
    config: &WorkerConfig,
    survey: &mut Survey,
    work_dir: &mut WorkDir,
) -> Result<Setup, Invalid> {
    let kinds = match config.sandbox {
        Choice::None if config.image.is_some() => {
            return Err(invalid!("--image needs a sandbox. Leave out --sandbox none"));
        }
        Choice::None if config.action_user.is_some() => {
            return Err(invalid!("--action-user needs a sandbox. Leave out --sandbox none"));
        }
        Choice::None => return Ok(Setup::default()),
        Choice::Auto => Kind::ALL.to_vec(),
        Choice::Only(kind) => vec![kind],
    };
    let (config, roots, dir) = (config.clone(), survey.software.clone(), work_dir.path().join("sandbox"));
    let gathered = tokio::task::spawn_blocking(move || {
        let (image, name) = config.image.as_ref().map(|image| open_image(image, &dir)).transpose()?.unzip();
        let (own, user) = (Account::look_up(None), ActionUser::choose(config.action_user.as_deref())?);
        let homes: Vec<_> = std::env::home_dir().into_iter().chain([own.home]).collect();
        let software = if image.is_some() { Software::default() } else { roots.find(&homes, &own.user) };
        let cure = std::env::current_exe().ok().and_then(|program| apparmor::cure(&config.probe, &program));
        Ok::<_, Invalid>((
            Materials { config, image, software, user, account: Account::look_up(user) },
            name,
            cure,
        ))
    });
    let (materials, image_name, cure) =
        gathered.await.map_err(|error| invalid!("cannot start: {error}"))??;
    let mut obstacles = Vec::new();
    for kind in kinds {
        let sandbox = match first_working(kind, &materials, work_dir).await {
            Ok(sandbox) => sandbox,
            Err(error) => {
                obstacles.push(format!("{}: {error}", kind.name()));
                continue;
            }
        };
        if let Some(name) = image_name {
            let report = try_out(&sandbox, &[], materials.config.probe.env.clone()).await;
            let report = report.map_err(|error| invalid!("cannot look into the image: {error}"))?;
            survey.move_into(&name, &report, &materials.config.facts)?;
        }
        let inputs = if sandbox.has_overlay { "overlays" } else { "copies" };
        let user = &materials.account.user;
        tracing::info!("actions run in {} as {user}, and their inputs are {inputs}", kind.name());
        let mut warnings = closed_devices(survey, sandbox.user);
        if kind == Kind::Landlock && !obstacles.is_empty() {
            warnings.push(format!(
                "only Landlock works here, so actions can open no socket and cannot write to /tmp ({}). {}",
                obstacles.join("; "),
                cure.as_deref().unwrap_or("Allow user namespaces, or install bubblewrap.")
            ));
        }
        return Ok(Setup { sandbox: Some(Arc::new(sandbox)), warnings });
    }
    Err(invalid!(
        "no sandbox works here ({}). To let actions do all that this user can, pass --sandbox none. {}",
        obstacles.join("; "),
        cure.as_deref().unwrap_or("Otherwise allow user namespaces, or install bubblewrap or Apptainer")
    ))
}

/// Tries a kind of sandbox with overlays, and then without.
async fn first_working(kind: Kind, materials: &Materials, work_dir: &mut WorkDir) -> io::Result<Sandbox> {
    let mut sandbox = tokio::task::block_in_place(|| {
        if let Some(user) = materials.user.filter(|_| !kind.has_mounts()) {
            work_dir.open_to(user, materials.config.is_work_dir_chosen)?;
        }
        assemble(kind, materials, work_dir.path())
    })?;
    if materials.config.overlay && kind.has_mounts() {
        sandbox.has_overlay = true;
        match try_out(&sandbox, &[inside::NOTHING], BTreeMap::new()).await {
            Ok(_) => return Ok(sandbox),
            Err(error) => tracing::debug!("{} does not work with overlays: {error}", kind.name()),
        }
        sandbox.has_overlay = false;
    }
    try_out(&sandbox, &[inside::NOTHING], BTreeMap::new()).await.map(|_| sandbox)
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
    let apptainer = programs::find(&["apptainer"]).ok_or_else(|| {
        failed(&"a file needs Apptainer in PATH to unpack it. Install that, or name a directory")
    })?;
    let digest = File::open(&path).and_then(|file| DigestFunction::Blake3.hasher().read_all(file));
    let digest = fs::create_dir_all(dir).and(digest).map_err(|error| failed(&error))?;
    programs::unpack(&apptainer, &path, &dir.join("image"), dir).map_err(|why| failed(&why))?;
    Ok((dir.join("image"), format!("{name}@{}", digest.short(12))))
}

/// This blocks.
fn assemble(kind: Kind, materials: &Materials, work_dir: &Path) -> io::Result<Sandbox> {
    let Materials { config, image, software, user, account } = materials;
    let is_root = rustix::process::geteuid().is_root();
    let program = match kind {
        Kind::Landlock if image.is_some() => return Err(io::Error::other("it cannot run an image")),
        Kind::Namespaces | Kind::Landlock => PathBuf::new(),
        Kind::Bwrap | Kind::Apptainer => {
            programs::find(&[kind.name()]).ok_or_else(|| io::Error::other("it is not in PATH"))?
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
    let (devices, files): (Vec<_>, Vec<_>) =
        config.expose.iter().cloned().partition(|path| path.starts_with("/dev") && !path.is_dir());
    let mut private = software.private.clone().sparing(&files);
    if is_root && user.is_none() && config.action_user.is_none() {
        // The worker cannot change its user, so its actions own /etc/shadow and the host's keys.
        private.guard_system_files(image.as_deref().unwrap_or(Path::new("/")));
    }
    // Other farms' and workers' files are there, if they have not been put elsewhere.
    let secrets =
        config.secrets.iter().cloned().chain([work_dir.into()]).chain(dirs::default_base().ok()).collect();
    let kit_place = if kind.has_mounts() { kit::PLACE.into() } else { dir.join("kit") };
    let kit = kit::assemble(&dir.join("kit"), &kit_place)?;
    let mut view = View::new(image.as_deref(), &[&software.shown[..], &files].concat())?;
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

/// Has this program look around within the sandbox, as an action, and returns what it printed.
async fn try_out(
    sandbox: &Sandbox,
    arguments: &[&str],
    environment: BTreeMap<String, String>,
) -> io::Result<Vec<u8>> {
    let (slot, overlay) = (sandbox.dir.join("trial"), sandbox.has_overlay);
    let (lower, stdout, stderr) = (slot.join("inputs"), slot.join("stdout"), slot.join("stderr"));
    let wrapper = tokio::task::block_in_place(|| {
        disk::make_empty(&slot)?;
        [&lower, &slot.join("tmp")]
            .into_iter()
            .try_for_each(|dir| user::create_dir_for(dir, sandbox.user))?;
        sandbox.wrap(&if overlay { slot.join(OVERLAY) } else { lower.clone() }, &slot, &[])
    })?;
    let program = sandbox.kit.whole.iter().map(|word| word.to_string_lossy().into_owned());
    let arguments =
        program.chain([inside::FLAG].iter().chain(arguments).map(|word| (*word).into())).collect();
    let launch = Launch {
        arguments,
        environment,
        directory: if sandbox.kind.has_mounts() { ROOT.into() } else { lower.clone() },
        stdout: stdout.clone(),
        stderr: stderr.clone(),
        wrapper: Some(wrapper),
    };
    let mut runner = Runner::start(None)?;
    let ran = async {
        runner.isolate(sandbox.isolation()).await?;
        if overlay {
            runner.ask(Order::Mount { lower, dir: slot.clone(), user: sandbox.user }).await?;
            // Some kernels mount it read-only, where the disk does not suit.
            tokio::fs::create_dir(runner.path_to(&slot.join(OVERLAY)).join("written")).await?;
        }
        runner.run(launch, PATIENCE, std::future::pending()).await
    };
    let ran = ran.await;
    runner.stop().await;
    match ran?.0.code {
        0 => tokio::fs::read(stdout).await,
        code => {
            let said = tokio::fs::read(stderr).await?;
            Err(io::Error::other(format!(
                "a trial run ended with code {code}: {:.600}",
                String::from_utf8_lossy(&said).trim()
            )))
        }
    }
}
