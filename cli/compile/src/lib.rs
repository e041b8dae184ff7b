//! This crate runs one compile of a CMake, Ninja or Make build on a farm, and gives the object that a local compile
//! would give.
//!
//! | Module | Job |
//! |---|---|
//! | `arguments` | Reads the compiler's command line, and knows which compiles must stay on this host |
//! | `scan` | Preprocesses the source here, which writes the depfile and finds the inputs |
//! | `layout` | Chooses the paths that the worker uses: the same for every checkout if the object allows, or else this one's |
//! | `action` | Builds the action, whose script checks that the worker has the same compiler and sees the same source |
//! | `remote` | Looks the action up, or uploads and runs it, and fetches its outputs |
//! | `slots` | Limits how many commands run on this host at once |

#![warn(missing_docs)]

mod action;
mod ancestors;
mod arguments;
mod depfile;
mod layout;
mod paths;
mod remote;
mod scan;
mod slots;

use std::{ffi::OsString, io};

use action::{Action, NO_COMPILER_CODE, OTHER_COMPILER_CODE, OTHER_FLAGS_CODE, OTHER_SOURCE_CODE};
use arguments::Arguments;
pub use layout::Project;
use layout::{Layout, PathUse};
pub use remote::Target;
use remote::{Farm, RemoteError};
use scan::Scan;
pub use slots::Slots;

/// A compile that is ready for the farm, or that is known to need this host.
pub struct Compile {
    name: String,
    plan: Result<Plan, String>,
}

struct Plan {
    /// These actions are tried in turn, until one gives what a local compile would.
    actions: Vec<Action>,
    /// This is the compiler's path.
    program: String,
    /// This host's compiler and assembler name themselves so.
    compiler: String,
    metadata: headroom_proto::reapi::RequestMetadata,
}

/// What the caller has left to do.
pub enum Outcome {
    /// The outputs are written, and the compiler's warnings are printed.
    Done,
    /// The command must run on this host. The user is to be told the reason, if there is one.
    RunLocally(Option<String>),
}

/// Examines `command`, and writes its depfile. Returns `None` if the command is no compile of one C or C++ file by GCC
/// or Clang, or if its source cannot be preprocessed. This blocks.
pub fn prepare(command: &[OsString], project: Project) -> io::Result<Option<Compile>> {
    let Some(arguments) = Arguments::parse(command) else { return Ok(None) };
    let name = arguments.source.clone();
    if let Some(why) = arguments.why_local().or_else(scan::why_local) {
        return Ok(Some(Compile { name, plan: Err(why) }));
    }
    let slot = Slots::for_scans().take()?;
    let Some(scan) = Scan::run(&arguments, &project)? else { return Ok(None) };
    drop(slot);
    let plan = if scan.reads_unlisted_files {
        Err("its assembly code includes a file".into())
    } else {
        let layouts = Layout::candidates(project, &path_use(&arguments, &scan));
        let actions =
            layouts.into_iter().filter_map(|layout| Action::new(&arguments, &scan, layout)).collect();
        Ok(Plan {
            actions,
            program: scan.program,
            compiler: scan.compiler,
            metadata: ancestors::metadata(&arguments),
        })
    };
    Ok(Some(Compile { name, plan }))
}

/// Sums up the ways in which a compile may write the paths of its files into its outputs.
fn path_use<'a>(arguments: &'a Arguments, scan: &Scan) -> PathUse<'a> {
    let ways = [("debug", arguments.has_debug_info()), ("macro", scan.asks_for_file_name)];
    let mapped_for = |(kind, _): &(&str, bool)| arguments.mapped_prefixes(kind);
    PathUse {
        is_certain: scan.holds_project_path || arguments.may_hide_paths(),
        written_through: ways.iter().filter(|(_, is_used)| *is_used).map(mapped_for).collect(),
        mapped: ways.iter().flat_map(mapped_for).collect(),
    }
}

impl Compile {
    /// Returns the source's path, as the command gives it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs the compile on the farm. An error is one that a local compile must not hide, such as a lack of memory.
    pub async fn run(self, target: &Target) -> Result<Outcome, tonic::Status> {
        let outcome = match self.plan {
            Ok(plan) => plan.run(target).await,
            Err(why) => Err(RemoteError::Unsuitable(why)),
        };
        match outcome {
            Ok(outcome) => Ok(outcome),
            Err(RemoteError::Unsuitable(why)) => Ok(Outcome::RunLocally(Some(why))),
            Err(RemoteError::Failed(status)) => Err(status),
        }
    }
}

impl Plan {
    async fn run(self, target: &Target) -> Result<Outcome, RemoteError> {
        let farm = Farm::connect(target, &self.metadata).await?;
        let mut why = "its files lie in too many directories".to_owned();
        for action in self.actions {
            let result = farm.result_of(&action).await?;
            match result.exit_code {
                0 if farm.deliver(action, &result).await? => return Ok(Outcome::Done),
                0 => {}
                OTHER_COMPILER_CODE => {
                    let theirs =
                        String::from_utf8_lossy(&farm.log(result.stdout_digest.as_ref()).await?).into_owned();
                    return Err(RemoteError::Unsuitable(format!(
                        "the pool's compiler differs: this host has \"{}\", and the pool \"{:.300}\". Use the pool's \
                         compiler, or choose another pool with `headroom init --cmake --pool`",
                        self.compiler.replace('\n', "; "),
                        theirs.trim().replace('\n', "; ")
                    )));
                }
                OTHER_SOURCE_CODE => {
                    let errors =
                        String::from_utf8_lossy(&farm.log(result.stdout_digest.as_ref()).await?).into_owned();
                    why = errors.lines().find(|line| line.contains("error")).map_or_else(
                        || "it preprocesses differently on the pool. A system header differs there, or it uses __TIME__ or __has_include".into(),
                        |error| format!("the pool cannot preprocess it ({error:.300}). Install the same headers there"),
                    );
                }
                OTHER_FLAGS_CODE => {
                    why = "the compiler takes flags from this host that it lacks on the pool. Give the workers its variables with --env".into();
                }
                NO_COMPILER_CODE => {
                    return Err(RemoteError::Unsuitable(format!(
                        "the pool's workers have no {}. Install it there, and name its directory in their --env PATH",
                        self.program
                    )));
                }
                // The local compiler prints the error. If the fault is the worker's, the build goes on.
                _ => return Ok(Outcome::RunLocally(None)),
            }
        }
        Err(RemoteError::Unsuitable(why))
    }
}
