//! `headroom completions` prints a shell's completion script.

use anyhow::Result;

use crate::output::print;

#[derive(clap::Args)]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self, mut program: clap::Command) -> Result<()> {
        // The script is buffered because `generate` panics if it cannot write, as to a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut program, "headroom", &mut script);
        print(String::from_utf8_lossy(&script).trim_end())
    }
}
