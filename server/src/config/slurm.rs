//! Reads `[pools.NAME.slurm]`, which describes the jobs that the server submits for a pool.

use std::{path::PathBuf, time::Duration};

use headroom_proto::{ByteSize, Invalid, PoolName, invalid, limits, quoted};
use headroom_support::{
    config_file::{Table, parse_duration},
    dirs,
};

use super::values::read_count;
use crate::slurm::{JobSize, SlurmConfig};

const MAX_JOBS: u32 = 10_000;
const MAX_SIZES: usize = 16;
/// The server depends on these flags of sbatch, so `sbatch-args` may not have them. Each entry has the long flag, the
/// short flag, and the key to use instead.
const RESERVED_FLAGS: [(&str, &str, &str); 13] = [
    ("job-name", "-J", ""),
    ("array", "-a", ""),
    ("wait", "-W", ""),
    ("clusters", "-M", ""),
    ("wrap", "", ""),
    ("output", "-o", "log-dir"),
    ("error", "-e", "log-dir"),
    ("chdir", "-D", "log-dir"),
    ("time", "-t", "time"),
    ("cpus-per-task", "-c", "cores"),
    ("mem", "", "memory"),
    ("mem-per-cpu", "", "memory-request"),
    ("mem-per-gpu", "", "memory"),
];

/// Reads the Slurm table of `pool`.
pub fn read(pool: &PoolName, mut table: Table) -> Result<SlurmConfig, Invalid> {
    let max_jobs = read_count(&mut table, "max-jobs", 1)?.unwrap_or(8);
    let built_in =
        JobSize { name: "default".into(), memory: ByteSize::gib(16), cores: 4, partition: None, max_jobs };
    let default = read_job_size(&mut table, built_in)?;
    let mut sizes = Vec::<JobSize>::new();
    for (name, mut size_table) in table.tables("sizes")? {
        // A size's name goes into the job's name, and the rules for a pool's name make it safe there.
        let name = name.parse::<PoolName>().map_err(|_| {
            size_table.locate(invalid!(
                "{} is not a name for a size; use letters, digits and dashes",
                quoted(&name)
            ))
        })?;
        if sizes.iter().any(|earlier| earlier.name == name.as_str()) {
            return Err(size_table.locate(invalid!("this size is described twice; keep one")));
        }
        let max_jobs = read_count(&mut size_table, "max-jobs", 1)?.unwrap_or(max_jobs);
        sizes.push(read_job_size(
            &mut size_table,
            JobSize { name: name.to_string(), max_jobs, ..default.clone() },
        )?);
        size_table.finish()?;
    }
    if sizes.len() > MAX_SIZES || max_jobs > MAX_JOBS {
        return Err(table.locate(invalid!("a pool may have {MAX_SIZES} sizes, and {MAX_JOBS} for max-jobs")));
    }
    if sizes.is_empty() {
        sizes.push(default);
    }
    sizes.sort_by_key(|size| (size.memory, size.cores));

    let time = table.value::<String>("time")?.map(|text| parse_wall_time(&text)).transpose();
    let log_dir = table.value::<PathBuf>("log-dir")?.unwrap_or("~/.cache/headroom/slurm".into());
    let config = SlurmConfig {
        pool: pool.clone(),
        sizes,
        max_jobs,
        time: time.map_err(|error| table.locate(error))?.unwrap_or(Duration::from_hours(4)),
        log_dir: dirs::expand_home(log_dir),
        memory_request: table.value("memory-request")?,
        account: read_line(&mut table, "account")?,
        qos: read_line(&mut table, "qos")?,
        gres: read_line(&mut table, "gres")?,
        setup: table.list::<String>("setup")?.join("\n").replace("\r\n", "\n"),
        scratch: read_line(&mut table, "scratch")?,
        program: table.value("program")?.map(dirs::expand_home),
        server: table.value("server")?,
        sbatch_args: read_arguments(&mut table, "sbatch-args")?,
        worker_args: read_arguments(&mut table, "worker-args")?,
        idle_timeout: table.duration("idle-timeout")?.unwrap_or(Duration::from_mins(2)),
        max_wait: table.duration("max-wait")?.unwrap_or(Duration::from_hours(1)),
        submit_interval: table.duration("submit-interval")?.unwrap_or(Duration::from_secs(1)),
    };
    if config.scratch.as_ref().is_some_and(|scratch| scratch.contains(['"', '`', '\\'])) {
        return Err(table.locate(invalid!("scratch may hold variables, but no quotes or backslashes")));
    }
    config
        .sbatch_args
        .iter()
        .try_for_each(|flag| check_sbatch_flag(flag))
        .map_err(|error| table.locate(error))?;
    table.finish().map(|()| config)
}

fn check_sbatch_flag(flag: &str) -> Result<(), Invalid> {
    // A long flag may be cut short, and a short one may be joined to its value.
    let names_flag =
        |long: &str, short: &str| match flag.strip_prefix("--").and_then(|rest| rest.split('=').next()) {
            Some(name) => !name.is_empty() && long.starts_with(name),
            None => !short.is_empty() && flag.starts_with(short),
        };
    match RESERVED_FLAGS.into_iter().find(|(long, short, _)| names_flag(long, short)) {
        Some((.., "")) => Err(invalid!(
            "with {} the server would lose track of its jobs; leave it out of sbatch-args",
            quoted(flag)
        )),
        Some((.., key)) => Err(invalid!(
            "set `{key}` in place of {} in sbatch-args, so that the server knows of it",
            quoted(flag)
        )),
        None => Ok(()),
    }
}

/// Reads the keys of a size, and takes those that are absent from `default`.
fn read_job_size(table: &mut Table, default: JobSize) -> Result<JobSize, Invalid> {
    let memory = table.value::<ByteSize>("memory")?.unwrap_or(default.memory);
    let cores = read_count(table, "cores", 1)?.unwrap_or(default.cores);
    if cores > limits::MAX_SLOTS {
        return Err(table.locate(invalid!("cores is {cores}, but may be at most {}", limits::MAX_SLOTS)));
    }
    let memory = memory.at_least(ByteSize::mib(128), "memory").map_err(|error| table.locate(error))?;
    let partition = read_line(table, "partition")?.or(default.partition);
    // Slurm counts in whole MiB.
    Ok(JobSize { memory: ByteSize::mib(memory.0 >> 20), cores, partition, ..default })
}

/// Reads `key` as one line of text. An empty text counts as absent.
fn read_line(table: &mut Table, key: &'static str) -> Result<Option<String>, Invalid> {
    match table.value::<String>(key)? {
        Some(text) if text.chars().any(char::is_control) => {
            Err(table.locate(invalid!("{key} must be one line, unlike {}", quoted(&text))))
        }
        text => Ok(text.filter(|text| !text.is_empty())),
    }
}

/// Reads a list of arguments. Each item is split as a shell would split it, so `"--env PATH"` is two arguments.
fn read_arguments(table: &mut Table, key: &'static str) -> Result<Vec<String>, Invalid> {
    let mut all = Vec::new();
    for item in table.list::<String>(key)? {
        let words = shlex::split(&item).filter(|_| !item.contains('\0'));
        all.extend(words.ok_or_else(|| {
            table.locate(invalid!("{key} has an open quote, or a NUL, in {}", quoted(&item)))
        })?);
    }
    Ok(all)
}

/// Parses a time limit, and rounds it up to whole minutes. The text either has units, or is in a form of `sbatch
/// --time`, where a bare number counts minutes.
fn parse_wall_time(text: &str) -> Result<Duration, Invalid> {
    let (days, rest) = text.split_once('-').map_or((None, text), |(days, rest)| (Some(days), rest));
    let fields: Result<Vec<u32>, _> =
        days.into_iter().chain(rest.split(':')).map(|field| field.trim().parse()).collect();
    let units: &[u64] = match (days, fields.as_deref().map(<[u32]>::len)) {
        (None, Ok(1 | 2)) => &[60, 1],
        (None, Ok(3)) => &[3600, 60, 1],
        (Some(_), Ok(2..=4)) => &[86_400, 3600, 60, 1],
        _ => &[],
    };
    let seconds: u64 = fields.iter().flatten().zip(units).map(|(field, unit)| u64::from(*field) * unit).sum();
    let time = parse_duration(&if units.is_empty() { text.into() } else { seconds.to_string() });
    let time = time.map_err(|_| {
        invalid!("time is {}; write one like 4h, 04:00:00 or 1-12, within a year", quoted(text))
    })?;
    Ok(Duration::from_mins(time.as_secs().div_ceil(60).max(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<SlurmConfig, Invalid> {
        read(&PoolName::default(), Table::parse("farm.toml", text)?)
    }

    #[test]
    fn reads_times_as_slurm_does() {
        for (text, minutes) in [
            ("30", 30),
            ("30:01", 31),
            ("04:00:00", 240),
            ("1-12", 2160),
            ("1-0:30", 1470),
            ("4 H", 240),
            ("90s", 2),
        ] {
            assert_eq!(parse_wall_time(text), Ok(Duration::from_mins(minutes)), "{text}");
        }
        for text in ["", "0", "-1", "1:2:3:4", "UNLIMITED", "999-0"] {
            assert!(parse_wall_time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_take_what_they_lack_from_the_pool() {
        let config = parse(
            "partition = 'cpu'\ncores = 8\ntime = 02:00:00\nsbatch-args = '--time-min=5 -Cx'\nworker_args = ['--env PATH', \"--fact 'a=b c'\"]\n\
             sizes.Large = { memory = '64 GB', partition = 'bigmem', max-jobs = 1 }\nsizes.small.memory = '4g'",
        )
        .unwrap();
        let sizes = config
            .sizes
            .iter()
            .map(|size| (&*size.name, size.cores, size.partition.as_deref(), size.max_jobs));
        assert_eq!(
            sizes.collect::<Vec<_>>(),
            [("small", 8, Some("cpu"), 8), ("large", 8, Some("bigmem"), 1)]
        );
        assert_eq!(config.time, Duration::from_hours(2));
        assert_eq!(config.worker_args, ["--env", "PATH", "--fact", "a=b c"]);
    }

    #[test]
    fn errors_name_the_key() {
        for (text, expected) in [
            ("memory = 4096", "memory"),
            ("sizes.'a:b'.cores = 1", "not a name for a size"),
            ("sizes.a.mem = '1G'", "unknown key \"mem\""),
            ("sbatch-args = '--job-name=x'", "lose track"),
            ("sbatch-args = '-Jx'", "lose track"),
            ("sbatch-args = '--cluster other'", "lose track"),
            ("sbatch-args = '--exclusive --mem=1G'", "set `memory`"),
            ("memory-request = 'whole'", "per-node, per-cpu or none"),
            ("worker-args = '\"'", "open quote"),
            ("account = \"a\\nb\"", "one line"),
            ("scratch = '/a\"b'", "no quotes"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.0.contains(expected), "{error}");
        }
    }
}
