//! What a server on this host costs, from /proc.

use std::{fs, time::Duration};

use headroom_proto::ByteSize;

#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    /// The one that listens on `port`, if this user may know.
    pub fn listening_on(port: u16) -> Option<Self> {
        let tables = ["tcp", "tcp6"]
            .map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default())
            .concat();
        let socket = tables.lines().find_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let is_it = fields.get(1)?.ends_with(&format!(":{port:04X}")) && *fields.get(3)? == "0A";
            is_it.then_some(format!("socket:[{}]", fields.get(9)?))
        })?;
        Self::all().find(|process| {
            let mut open = fs::read_dir(format!("/proc/{}/fd", process.0)).into_iter().flatten().flatten();
            open.any(|file| fs::read_link(file.path()).is_ok_and(|target| target.as_os_str() == &*socket))
        })
    }

    /// Its own and its descendants', living or reaped, so that of the actions too.
    pub fn cpu(self) -> Duration {
        let ticks: u64 =
            self.family().iter().flat_map(|member| member.stat().into_iter().skip(11).take(4)).sum();
        Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
    }

    /// The most that it has had resident since [`Self::forget_peak`], and what its descendants hold alone.
    pub fn peak(self) -> ByteSize {
        let others = self.family().into_iter().skip(1).map(|member| member.size("RssAnon:"));
        self.size("VmHWM:") + others.sum()
    }

    pub fn forget_peak(self) {
        _ = fs::write(format!("/proc/{}/clear_refs", self.0), "5");
    }

    fn size(self, name: &str) -> ByteSize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap_or_default();
        status.lines().find_map(|line| line.strip_prefix(name)?.parse().ok()).unwrap_or_default()
    }

    fn family(self) -> Vec<Self> {
        let parents: Vec<_> = Self::all().map(|process| (process, process.stat().get(1).copied())).collect();
        let (mut family, mut next) = (vec![self], 0);
        while let Some(&Self(id)) = family.get(next) {
            family.extend(
                parents.iter().filter(|(_, parent)| *parent == Some(id.into())).map(|(child, _)| *child),
            );
            next += 1;
        }
        family
    }

    /// The fields that follow its name.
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
