//! Adds the examples that end each subcommand's `--help`.

const EXAMPLES: &[(&str, &[&str])] = &[
    ("up", &["", "--memory 12G --slots 4"]),
    ("server", &["--max-size 200G", "--auth --listen 0.0.0.0"]),
    ("worker", &["--server grpcs://head-node:8980 --token-file nodes.token", "--pool power9 --memory 60G"]),
    ("login", &["login.example.edu", ""]),
    ("logout", &[""]),
    ("whoami", &["", "--json"]),
    ("web", &[""]),
    ("invite", &["ada --instance physics", "ada --group students --expires 7d"]),
    ("status", &["--watch", "--json"]),
    ("explain", &["hlo_evaluator.cc", "//xla/service:hlo_parser", "bazel-bin/xla/libxla.so", "3fa9c1d2"]),
    ("logs", &["--follow hlo_evaluator.cc", "//xla:literal_test"]),
    ("reproduce", &["hlo_evaluator.cc /tmp/failure"]),
    ("cancel", &["7d1c9f52", "hlo_evaluator.cc", "--user ada"]),
    ("usage", &["", "--by user --since 2026-09-01 --csv"]),
    ("history", &["hlo_*.cc", "export", "import history.json --pool power9"]),
    ("init", &["", "--pool power9", "--check", "--image docker://ghcr.io/lab/build:1.2", "--cmake"]),
    ("compile", &["g++ -O2 -c solver.cc -o solver.o"]),
    ("run", &["--pool power9 gcc --version", "--property gpus=1 nvidia-smi"]),
    ("audit", &["dist/jaxlib.whl"]),
    ("doctor", &[""]),
    ("pool", &["", "accept power9"]),
    ("cache", &["", "verify", "backup /backups/headroom"]),
    ("downloads", &["", "import repository-cache"]),
    ("image", &["", "import build.tar", "delete ghcr.io/lab/build:1.2"]),
    ("migrate", &["--database postgresql://headroom@db/farm --bucket s3://builds", "--config farm.toml"]),
    ("adopt", &["restored --config farm.toml", "copy --config staging.toml"]),
    ("ca-cert", &["--server head-node --token-file my.token"]),
    ("drain", &["node12 --wait", "--pool power9 --timeout 10m"]),
    ("token", &["create admin --role admin", "create nodes --role worker --pool power9"]),
    ("log", &["", "revoked --limit 10"]),
    ("completions", &["bash", "zsh"]),
];

pub fn add(program: clap::Command) -> clap::Command {
    EXAMPLES.iter().fold(program, |program, (name, examples)| {
        let quote = |word: &str| if word.contains('*') { format!(" '{word}'") } else { format!(" {word}") };
        let line = |example: &&str| {
            format!("\n  headroom {name}{}", example.split_whitespace().map(quote).collect::<String>())
        };
        program.mut_subcommand(name, |command| {
            command
                .after_help(examples.iter().map(line).fold("Examples:".to_owned(), |all, line| all + &line))
        })
    })
}
