//! Runs a real OCI registry on loopback, and makes images in it with crane.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::Signal;

use super::{Process, files_under, output_of, tool, until};

/// A registry with a directory of its own. Dropping it stops the registry.
pub struct Registry {
    /// The registry's `HOST:PORT`.
    pub address: String,
    /// The registry's process, whose log has a line for each request.
    pub process: Process,
    dir: tempfile::TempDir,
}

impl Registry {
    /// Starts an empty registry.
    pub async fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let storage = dir.path().join("storage");
        let config = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {}}}}}\nhttp: {{addr: '127.0.0.1:0'}}\nlog: {{accesslog: {{disabled: true}}}}\n",
            storage.display()
        );
        fs::write(dir.path().join("config.yml"), config).unwrap();
        let mut command = Command::new(tool("registry"));
        let process =
            Process::start(command.arg("serve").arg(dir.path().join("config.yml")), dir.path().join("log"));
        let address = || Some(process.log().split_once("listening on ")?.1.split_once('"')?.0.to_owned());
        until("the registry listens", async || address().is_some()).await;
        Self { address: address().unwrap(), process, dir }
    }

    /// Returns the table of a server's config that allows this registry's repositories under lab/.
    pub fn config(&self) -> String {
        format!("[images]\nallow = ['http://{}/lab/*']\n", self.address)
    }

    /// Returns the full name of the image `name`, such as `lab/build:1`.
    pub fn name(&self, name: &str) -> String {
        format!("{}/{name}", self.address)
    }

    /// Runs crane with `arguments`, in which `@` before a name stands for this registry. Returns what it prints.
    pub fn crane(&self, arguments: &str) -> String {
        let arguments = arguments
            .split_whitespace()
            .map(|word| word.strip_prefix('@').map_or(word.into(), |name| self.name(name)));
        output_of(
            Command::new(tool("crane"))
                .args(arguments)
                .env("HOME", self.dir.path())
                .current_dir(self.dir.path()),
        )
    }

    /// Pushes the image `name`, which has the tar file `layer` on top of the image `base`, or on top of nothing.
    pub fn push(&self, name: &str, base: Option<&str>, layer: &Path) {
        let base = base.map(|base| format!("--base @{base}")).unwrap_or_default();
        self.crane(&format!("append {base} --new_layer {} --new_tag @{name}", layer.display()));
    }

    /// Runs the shell script `fill` in an empty directory, and returns a tar file of what it leaves there. `tar_flags`
    /// are passed to tar.
    pub fn layer_with(&self, fill: &str, tar_flags: &str) -> PathBuf {
        let root = tempfile::tempdir_in(self.dir.path()).unwrap();
        let (layer, script) =
            (root.path().with_extension("tar"), format!("{fill}; tar {tar_flags} -cf \"$0\" ."));
        output_of(Command::new("sh").args(["-ec", &script]).arg(&layer).current_dir(root.path()));
        layer
    }

    /// Does the same as [`Self::layer_with`], with no flags.
    pub fn layer(&self, fill: &str) -> PathBuf {
        self.layer_with(fill, "")
    }

    /// Pushes an image that has only the programs of busybox, in /bin.
    pub fn push_busybox(&self, name: &str) {
        let fill = "for name in sh cat ls id test; do ln -s busybox bin/$name; done";
        self.push(name, None, &self.layer(&format!("mkdir bin; cp '{}' bin; {fill}", tool("busybox"))));
    }

    /// Returns the file in which the registry keeps the top layer of the image `name`.
    pub fn top_layer(&self, name: &str) -> PathBuf {
        let manifest: serde_json::Value =
            serde_json::from_str(&self.crane(&format!("manifest @{name}"))).unwrap();
        let hash = &manifest["layers"].as_array().unwrap().last().unwrap()["digest"].as_str().unwrap()
            ["sha256:".len()..];
        files_under(&self.path("storage"))
            .into_iter()
            .find(|path| path.ends_with(format!("{hash}/data")))
            .unwrap()
    }

    /// Counts the downloads of blobs that Headroom has made.
    pub fn downloads(&self) -> usize {
        let is_download = |line: &&str| {
            ["response completed", "method=GET", "/blobs/", "headroom/"]
                .iter()
                .all(|part| line.contains(part))
        };
        self.process.log().lines().filter(is_download).count()
    }

    /// Returns the path of `name` in the directory that crane runs in.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        // The registry goes on ignoring SIGINT if the tests do, as they do when a script runs them in the background.
        self.process.end(Signal::KILL);
    }
}
