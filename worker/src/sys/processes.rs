//! Finds, measures and kills processes through /proc.

use std::{collections::HashMap, fs, path::Path, sync::LazyLock, time::Duration};

use rustix::process::{Pid, Signal, kill_process};

/// This says whether /proc lists each thread's children. Some kernels are built without these lists.
static HAS_CHILD_LISTS: LazyLock<bool> = LazyLock::new(|| {
    let own = std::process::id();
    Path::new(&format!("/proc/{own}/task/{own}/children")).exists()
});

/// The fields of /proc/PID/stat that matter here.
pub struct Stat {
    pub parent: u32,
    pub group: u32,
    pub session: u32,
    /// This says whether the process has forked and not called `exec` since, so that it may share its parent's pages.
    pub is_fork_without_exec: bool,
    /// The CPU time of the process, and of the children that it has reaped.
    pub cpu: Duration,
    pub is_zombie: bool,
    pub threads: u64,
}

pub fn stat(pid: u32) -> Option<Stat> {
    let text = read(pid, "stat")?;
    // The name comes second, and may hold anything.
    let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    let ticks: u64 = (11..15).filter_map(number).sum();
    Some(Stat {
        parent: number(1)?.try_into().ok()?,
        group: number(2)?.try_into().ok()?,
        session: number(3)?.try_into().ok()?,
        is_fork_without_exec: number(6)? & 0x40 != 0,
        cpu: Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()),
        threads: number(17)?,
        is_zombie: fields.first() == Some(&"Z"),
    })
}

/// Reads `file` in the /proc directory of `pid`. Invalid UTF-8 is replaced, since a process's name may hold any bytes.
pub fn read(pid: u32, file: &str) -> Option<String> {
    fs::read(format!("/proc/{pid}/{file}")).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns the number after `name` at the start of a line, as in /proc and cgroup files.
pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

/// Lists every process beneath `root`, parents first.
pub fn descendants(root: u32) -> Vec<u32> {
    if *HAS_CHILD_LISTS { walk(root, children) } else { scan(root) }
}

fn scan(root: u32) -> Vec<u32> {
    let mut by_parent: HashMap<u32, Vec<u32>> = HashMap::new();
    for (pid, stat) in all() {
        by_parent.entry(stat.parent).or_default().push(pid);
    }
    walk(root, |pid| by_parent.remove(&pid).unwrap_or_default())
}

fn walk(root: u32, mut children: impl FnMut(u32) -> Vec<u32>) -> Vec<u32> {
    let (mut found, mut next) = (children(root), 0);
    while let Some(&pid) = found.get(next) {
        found.extend(children(pid));
        next += 1;
    }
    found
}

/// Lists the children of `pid`, if the kernel keeps such lists.
pub fn children(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists.flat_map(|list| parse_pids(&list)).collect()
}

pub fn parse_pids(list: &str) -> Vec<u32> {
    list.split_ascii_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

pub fn all() -> impl Iterator<Item = (u32, Stat)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter_map(|pid| Some((pid, stat(pid)?)))
}

/// Lists the living processes of the session that `leader` began, whoever their parents are now.
pub fn session(leader: u32) -> Vec<u32> {
    all().filter(|(_, stat)| stat.session == leader && !stat.is_zombie).map(|(pid, _)| pid).collect()
}

/// A value of `oom_score_adj`, which says how soon the OOM killer takes a process. Both ranks go before the worker.
#[derive(Debug, Clone, Copy)]
pub enum OomRank {
    First = 1000,
    /// A process of this rank goes after any of the first rank, unless it holds nine tenths of the memory.
    Last = 100,
}

/// Sets the rank of `pid`. Any user may move a process of their own between the two ranks.
pub fn set_oom_rank(pid: u32, rank: OomRank) {
    _ = fs::write(format!("/proc/{pid}/oom_score_adj"), (rank as u32).to_string());
}

/// Sends SIGKILL to each of `pids`. Returns false if none received it.
pub fn kill(pids: &[u32]) -> bool {
    let pids = pids.iter().filter_map(|pid| Pid::from_raw(pid.cast_signed()));
    pids.filter(|pid| kill_process(*pid, Signal::KILL).is_ok()).count() > 0
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader},
        process::{Command, Stdio},
    };

    use super::*;

    #[test]
    fn both_ways_of_finding_descendants_agree() {
        let script = "sh -c 'sleep 600 & echo $$ $!; wait'; true";
        let mut shell = Command::new("sh")
            .args(["-c", script])
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(shell.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let (listed, scanned) = (descendants(shell.id()), scan(shell.id()));
        assert!(kill(&parse_pids(&line)));
        shell.wait().unwrap();
        assert_eq!((listed, scanned), (parse_pids(&line), parse_pids(&line)));
    }
}
