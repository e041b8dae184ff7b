//! Finding out which sandbox works on this host, by running this program in each.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use headroom_proto::{DigestFunction, Invalid, invalid, startup::dirs};

use super::{Choice, Kind, ROOT, Sandbox, View, account::Account, kit, programs};
use crate::{
    WorkerConfig,
    disk::{self, blocking},
    facts::{Software, Survey, inside},
    run::{Launch, OVERLAY, Order, Runner},
};

/// Looking at an image's compilers can be slow, as it is on the host.
const PATIENCE: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct Setup {
    pub sandbox: Option<Arc<Sandbox>>,
    /// Why each sandbox that `auto` passed over does not work.
    pub obstacles: Vec<String>,
}

impl Setup {
    pub fn name(&self) -> &'static str {
        self.sandbox.as_ref().map_or("none", |sandbox| sandbox.kind.name())
    }

    /// What the operator should know.
    pub fn warning(&self) -> Option<String> {
        if self.sandbox.is_some() {
            let is_root = rustix::process::geteuid().is_root();
            return is_root.then(|| {
                "actions can read root's files under /etc. Start the worker as an ordinary user.".into()
            });
        }
        (!self.obstacles.is_empty()).then(|| {
            format!(
                "actions run with no sandbox, and can do all that this user can: {}. Install bubblewrap or Apptainer, or pass --sandbox none.",
                self.obstacles.join("; ")
            )
        })
    }
}

/// With an image, this also replaces what `survey` says of the host's software.
pub async fn set_up(config: &WorkerConfig, survey: &mut Survey, work_dir: &Path) -> Result<Setup, Invalid> {
    let kinds = match config.sandbox {
        Choice::None if config.image.is_some() => {
            return Err(invalid!("--image needs a sandbox. Leave out --sandbox none"));
        }
        Choice::None => return Ok(Setup::default()),
        Choice::Auto => vec![Kind::Bwrap, Kind::Apptainer],
        Choice::Only(kind) => vec![kind],
    };
    let (dir, named) = (work_dir.join("sandbox"), config.image.clone());
    let unpacked = dir.clone();
    let image =
        blocking(move || io::Result::Ok(named.map(|image| open_image(&image, &unpacked)).transpose()));
    let (image, image_name) = image.await.map_err(|error| invalid!("cannot start: {error}"))??.unzip();
    let roots = image.is_none().then(|| survey.software.clone());
    let found = blocking(move || {
        let account = Account::look_up();
        let homes: Vec<_> = std::env::home_dir().into_iter().chain([account.home.clone()]).collect();
        io::Result::Ok((roots.map(|roots| roots.find(&homes, &account.user)).unwrap_or_default(), account))
    });
    let (software, account) = found.await.map_err(|error| invalid!("cannot start: {error}"))?;
    let (own, mut obstacles) = (work_dir.to_owned(), Vec::new());
    for kind in kinds {
        let (software, account) = (software.clone(), account.clone());
        let (settings, own, image) = (config.clone(), own.clone(), image.clone());
        let sandbox = blocking(move || assemble(kind, &settings, &own, image.as_deref(), software, &account));
        let tried = async {
            let mut sandbox = sandbox.await?;
            if config.overlay {
                let tried = try_out(&sandbox, true, &[inside::NOTHING], BTreeMap::new()).await;
                sandbox.has_overlay = tried
                    .inspect_err(|error| tracing::info!("overlays do not work in {}: {error}", kind.name()))
                    .is_ok();
            }
            if !sandbox.has_overlay {
                try_out(&sandbox, false, &[inside::NOTHING], BTreeMap::new()).await?;
            }
            io::Result::Ok(sandbox)
        };
        let sandbox = match tried.await {
            Ok(sandbox) => sandbox,
            Err(error) => {
                obstacles.push(format!("{}: {error}", kind.name()));
                continue;
            }
        };
        if let Some(name) = image_name {
            let report = try_out(&sandbox, false, &[], config.probe.env.clone()).await;
            let report = report.map_err(|error| invalid!("cannot look into the image: {error}"))?;
            survey.move_into(&name, &report, &config.facts)?;
        }
        let inputs = if sandbox.has_overlay { "overlays" } else { "copies" };
        tracing::info!("actions run in {}, and their inputs are {inputs}", kind.name());
        return Ok(Setup { sandbox: Some(Arc::new(sandbox)), obstacles });
    }
    if config.sandbox == Choice::Auto && image.is_none() {
        return Ok(Setup { sandbox: None, obstacles });
    }
    Err(invalid!(
        "no sandbox works here ({}). Install one, and check that this user may create user namespaces",
        obstacles.join("; ")
    ))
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
fn assemble(
    kind: Kind,
    config: &WorkerConfig,
    work_dir: &Path,
    image: Option<&Path>,
    Software { mut shown, mut hidden }: Software,
    account: &Account,
) -> io::Result<Sandbox> {
    let program = programs::find(&[kind.name()]).ok_or_else(|| io::Error::other("it is not in PATH"))?;
    if kind == Kind::Apptainer && rustix::process::geteuid().is_root() {
        return Err(io::Error::other(
            "it would leave root's powers over /proc to actions, so it is for ordinary users only",
        ));
    }
    let dir = work_dir.join("sandbox");
    disk::make_empty(&dir.join("kit"))?;
    fs::create_dir_all(dir.join("empty"))?;
    File::create(dir.join("empty-file"))?;
    let (devices, files): (Vec<_>, Vec<_>) =
        config.expose.iter().cloned().partition(|path| path.starts_with("/dev") && !path.is_dir());
    // The operator may expose on purpose what would otherwise be hidden.
    let exposed: Vec<_> = files.iter().filter_map(|path| path.canonicalize().ok()).collect();
    hidden.retain(|entry| !exposed.iter().any(|path| path.starts_with(entry) || entry.starts_with(path)));
    shown.extend(files);
    // Other farms' and workers' files are there, if they have not been put elsewhere.
    let secrets = config.secrets.iter().cloned().chain([work_dir.into()]).chain(dirs::default_base().ok());
    let secrets = secrets.chain(hidden).collect();
    let (kit, mut view) = (kit::assemble(&dir.join("kit"))?, View::new(image, &shown)?);
    let home = view.make_room_for_home(&account.home, image.is_some());
    let account_files = account.complete_files(&view, &dir)?;
    Ok(Sandbox { kind, has_overlay: false, program, dir, kit, view, home, account_files, secrets, devices })
}

/// Has this program look around within the sandbox, as an action, and returns what it printed.
async fn try_out(
    sandbox: &Sandbox,
    overlay: bool,
    arguments: &[&str],
    environment: BTreeMap<String, String>,
) -> io::Result<Vec<u8>> {
    let slot = sandbox.dir.join("trial");
    let (lower, stdout, stderr) = (slot.join("inputs"), slot.join("stdout"), slot.join("stderr"));
    let wrapper = tokio::task::block_in_place(|| {
        disk::make_empty(&slot)?;
        [&lower, &slot.join("tmp")].into_iter().try_for_each(fs::create_dir)?;
        sandbox.wrap(&if overlay { slot.join(OVERLAY) } else { lower.clone() }, &slot, &[])
    })?;
    let program = sandbox.kit.whole.iter().map(|word| word.to_string_lossy().into_owned());
    let arguments =
        program.chain([inside::FLAG].iter().chain(arguments).map(|word| (*word).into())).collect();
    let launch = Launch {
        arguments,
        environment,
        directory: ROOT.into(),
        stdout: stdout.clone(),
        stderr: stderr.clone(),
        wrapper: Some(wrapper),
    };
    let mut runner = Runner::start(None)?;
    let ran = async {
        if overlay {
            runner.ask(Order::Isolate).await?;
            runner.ask(Order::Mount { lower, dir: slot.clone() }).await?;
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
