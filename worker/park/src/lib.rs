//! Parks processes without root: freezes them, moves their memory to a file, and later lets them go on unchanged.
//!
//! [`Frozen::new`] stops every thread with ptrace. [`Frozen::write_out`] copies each process's private anonymous pages
//! to a compressed file, and makes the process discard them with `madvise`. [`Frozen::thaw`] writes the pages back,
//! checks them, and detaches.
//!
//! A process whose memory is gone must never run on. Every thread is therefore traced with `PTRACE_O_EXITKILL`, so the
//! kernel kills it if the tracing thread ends, and dropping a [`Frozen`] kills it too.
//!
//! The tracing thread must have no children of its own, since it waits for any of its tracees. A process whose exit
//! status matters must not be a child of the tracer's process either: if it ends while it is being frozen, that wait
//! reaps it. Everything here blocks.
//!
//! | Module | Job |
//! |---|---|
//! | `frozen` | The steps of parking, in order |
//! | `freeze` | Stopping every thread of a changing set of processes |
//! | `eligibility` | What makes a process unsafe to park |
//! | `interrupted_call` | Hiding the stop from the system call that it interrupted |
//! | `pages` | Choosing the pages to move |
//! | `image` | The file that holds those pages |
//! | `remote_call` | Making a stopped thread call `madvise` |
//! | `architecture` | The registers of x86-64, aarch64 and ppc64le |
//! | `tracee` | The ptrace requests, and access to another process's memory |
//!
//! This is a crate of its own so that its tests can be built for other architectures, and run in virtual machines.

#![warn(missing_docs)]

mod architecture;
mod eligibility;
mod error;
mod freeze;
mod frozen;
mod image;
mod interrupted_call;
mod pages;
mod remote_call;
#[cfg(test)]
mod tests;
mod tracee;

pub use error::Error;
pub use frozen::Frozen;
