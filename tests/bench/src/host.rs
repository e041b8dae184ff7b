//! Reads the CPU time and memory of a server on this host from /proc.

use std::{fs, time::Duration};

use headroom_proto::ByteSize;

/// A process on this host, by its id.
#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    /// Finds the process that listens on `port`, if this user may inspect it.
    pub fn listening_on(port: u16) -> Option<Self> {
        let tables = ["tcp", "tcp6"]
            .map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default())
            .concat();
        let socket = tables.lines().find_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let is_listener = fields.get(1)?.ends_with(&format!(":{port:04X}")) && *fields.get(3)? == "0A";
            is_listener.then_some(format!("socket:[{}]", fields.get(9)?))
        })?;
        Self::all().find(|process| {
            let mut open = fs::read_dir(format!("/proc/{}/fd", process.0)).into_iter().flatten().flatten();
            open.any(|file| fs::read_link(file.path()).is_ok_and(|target| target.as_os_str() == &*socket))
        })
    }

    /// Returns the CPU time of the process and its descendants, living or reaped, which includes that of the actions.
    pub fn cpu(self) -> Duration {
        let ticks: u64 =
            self.process_tree().iter().flat_map(|member| member.stat().into_iter().skip(11).take(4)).sum();
        Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
    }

    /// Returns the process's peak resident size since [`Self::reset_peak`], plus the anonymous memory that its
    /// descendants hold now.
    pub fn peak(self) -> ByteSize {
        let others = self.process_tree().into_iter().skip(1).map(|member| member.size("RssAnon:"));
        self.size("VmHWM:") + others.sum()
    }

    pub fn reset_peak(self) {
        _ = fs::write(format!("/proc/{}/clear_refs", self.0), "5");
    }

    fn size(self, name: &str) -> ByteSize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap_or_default();
        status.lines().find_map(|line| line.strip_prefix(name)?.parse().ok()).unwrap_or_default()
    }

    fn process_tree(self) -> Vec<Self> {
        let parents: Vec<_> = Self::all().map(|process| (process, process.stat().get(1).copied())).collect();
        let (mut process_tree, mut next) = (vec![self], 0);
        while let Some(&Self(id)) = process_tree.get(next) {
            process_tree.extend(
                parents.iter().filter(|(_, parent)| *parent == Some(id.into())).map(|(child, _)| *child),
            );
            next += 1;
        }
        process_tree
    }

    /// Returns the fields of `/proc/PID/stat` that follow the process's name.
    fn stat(self) -> Vec<u64> {
        let text = fs::read_to_string(format!("/proc/{}/stat", self.0)).unwrap_or_default();
        text.rsplit(") ")
            .next()
            .unwrap_or_default()
            .split(' ')
            .map(|field| field.parse().unwrap_or(0))
            .collect()
    }

    fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Self)
    }
}
