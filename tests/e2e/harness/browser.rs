//! Drives real Chromium through chromedriver.

use std::{
    fs,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use fantoccini::{ClientBuilder, Locator, wd::WebDriverCompatibleCommand};
use hyper_util::client::legacy::connect::HttpConnector;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use super::{WAIT_TIMEOUT, tool, until};

/// The width of a desktop's window, in pixels.
const WIDE: u32 = 1200;
/// The width of a phone's screen, in pixels.
const NARROW: u32 = 380;

/// This script lists the badges whose contrast is under 4.5, as WCAG computes it.
const FAINT_BADGES: &str = r"
    const linear = c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4;
    const luminance = colour => colour.match(/[\d.]+/g).reduce((sum, c, i) => sum + linear(+c) * [0.2126, 0.7152, 0.0722][i], 0.05);
    const contrast = ({ color, backgroundColor }) => Math.exp(Math.abs(Math.log(luminance(color) / luminance(backgroundColor))));
    return [...document.querySelectorAll('.badge')].filter(e => !(contrast(getComputedStyle(e)) >= 4.5)).map(e => e.className)";

/// A headless Chromium that can reach only loopback. Dropping it kills the browser and its driver.
pub struct Browser {
    client: fantoccini::Client,
    driver: Child,
    _dir: tempfile::TempDir,
}

impl Browser {
    /// Starts the browser, with a wide window and the light colour scheme.
    pub async fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("log");
        let mut command = Command::new(tool("chromedriver"));
        command.arg("--port=0").envs(["HOME", "TMPDIR"].map(|name| (name, dir.path())));
        command.stdout(fs::File::create(&log).unwrap()).stderr(Stdio::null());
        let driver = std::os::unix::process::CommandExt::process_group(&mut command, 0).spawn().unwrap();
        let port = || {
            Some(
                fs::read_to_string(&log)
                    .ok()?
                    .split_once("successfully on port ")?
                    .1
                    .split_once('.')?
                    .0
                    .to_owned(),
            )
        };
        until("chromedriver listens", async || port().is_some()).await;

        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--hide-scrollbars",
            "--no-first-run",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        // Chromium refuses to start as root otherwise.
        flags.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let options = json!({ "acceptInsecureCerts": true, "goog:chromeOptions": { "args": flags }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let mut builder = ClientBuilder::new(HttpConnector::new());
        let address = format!("http://127.0.0.1:{}", port().unwrap());
        let client =
            builder.capabilities(options.as_object().unwrap().clone()).connect(&address).await.unwrap();
        let browser = Self { client, driver, _dir: dir };
        browser.set_view(WIDE, "light").await;
        browser
    }

    /// Loads the page at `url`.
    pub async fn open(&self, url: &str) {
        self.client.goto(url).await.unwrap();
    }

    /// Returns the current page's URL.
    pub async fn url(&self) -> String {
        self.client.current_url().await.unwrap().into()
    }

    /// Returns the current page's cookies, as a `Cookie` header has them.
    pub async fn cookies(&self) -> String {
        let all = self.client.get_all_cookies().await.unwrap();
        all.iter().map(|cookie| cookie.stripped().to_string()).collect::<Vec<_>>().join("; ")
    }

    /// Runs `script` as the body of a JavaScript function, and returns its value.
    pub async fn run(&self, script: &str) -> Value {
        self.client.execute(script, Vec::new()).await.unwrap()
    }

    /// Returns the text of each element that matches the CSS `selector`, with runs of whitespace made single spaces.
    pub async fn texts(&self, selector: &str) -> Vec<String> {
        let text = r"(e.innerText ?? e.textContent).replace(/\s+/g, ' ').trim()";
        serde_json::from_value(
            self.run(&format!("return [...document.querySelectorAll({selector:?})].map(e => {text})")).await,
        )
        .unwrap()
    }

    /// Returns the text of the elements that match the CSS `selector`, one to a line.
    pub async fn text(&self, selector: &str) -> String {
        self.texts(selector).await.join("\n")
    }

    /// Waits until an element that matches `selector` shows `phrase`.
    ///
    /// The page is not reloaded, so this tests that it keeps itself up to date.
    pub async fn shows(&self, selector: &str, phrase: &str) {
        let shown = until(phrase, async || self.text(selector).await.contains(phrase));
        let outcome = tokio::time::timeout(WAIT_TIMEOUT / 2, shown).await;
        assert!(outcome.is_ok(), "{selector} never showed {phrase:?} in:\n{}", self.text("body").await);
    }

    /// Clicks the first link that matches the CSS `selector`, and waits for the next page.
    pub async fn click(&self, selector: &str) {
        self.navigate(async || self.client.find(Locator::Css(selector)).await?.click().await).await;
    }

    /// Clicks the link whose text is `text`, and waits for the next page.
    pub async fn follow(&self, text: &str) {
        self.navigate(async || self.client.find(Locator::LinkText(text)).await?.click().await).await;
    }

    /// Submits `text` in the page's search box, and waits for the next page.
    pub async fn search(&self, text: &str) {
        self.navigate(async || {
            let input = self.client.find(Locator::Css("input")).await?;
            input.clear().await?;
            input.send_keys(&format!("{text}\n")).await
        })
        .await;
    }

    /// Calls `act`, and waits until the page to which it leads has loaded.
    ///
    /// A failed call is repeated, since a live page may replace or move an element after it has been found.
    async fn navigate(&self, act: impl AsyncFn() -> Result<(), fantoccini::error::CmdError>) {
        self.run("window.isOld = true").await;
        for tries in 1.. {
            let Err(error) = act().await else { break };
            assert!(tries < 5, "{error} in:\n{}", self.text("body").await);
        }
        until("the next page loads", async || {
            self.run("return !window.isOld && document.readyState == 'complete'").await == true
        })
        .await;
    }

    /// Checks the page in narrow, dark and light views. It must not scroll sideways, must change in the dark, must
    /// have legible badges, must load nothing from another origin, and must have logged no error.
    ///
    /// Under `make screenshots`, this also saves a picture of each view as `NAME-VIEW.png`.
    pub async fn inspect(&self, name: &str) {
        let mut backgrounds = Vec::new();
        for (view, width, scheme) in
            [("narrow", NARROW, "light"), ("dark", WIDE, "dark"), ("light", WIDE, "light")]
        {
            self.set_view(width, scheme).await;
            let scrolls = "return [document.documentElement, ...document.querySelectorAll('section')].some(e => e.scrollWidth > e.clientWidth)";
            let scrolls = self.run(scrolls).await;
            backgrounds.push(self.run("return getComputedStyle(document.body).backgroundColor").await);
            if let Some(dir) = std::env::var_os("SCREENSHOTS").map(PathBuf::from) {
                let height = self.run("return document.body.scrollHeight").await;
                self.resize(width, height.as_u64().unwrap().min(2400)).await;
                fs::create_dir_all(&dir).unwrap();
                fs::write(dir.join(format!("{name}-{view}.png")), self.client.screenshot().await.unwrap())
                    .unwrap();
            }
            assert_eq!(scrolls, false, "{name} is too wide when {view}");
            assert_eq!(self.run(FAINT_BADGES).await, json!([]), "{name} has faint badges when {view}");
        }
        assert_ne!(backgrounds[1], backgrounds[2], "{name} is the same in the dark");
        self.set_view(WIDE, "light").await;
        let foreign = "return performance.getEntriesByType('resource').filter(e => new URL(e.name).origin != location.origin).length";
        assert_eq!(self.run(foreign).await, 0);
        assert_eq!(self.console_errors().await, json!([]), "{name}");
    }

    /// Returns the errors in the console since the last call, such as those of a script or of the content security
    /// policy.
    pub async fn console_errors(&self) -> Value {
        self.client.issue_cmd(Extension("se/log", json!({ "type": "browser" }))).await.unwrap()
    }

    /// Sets the window's width, and the colour scheme that the page is told to prefer.
    async fn set_view(&self, width: u32, scheme: &str) {
        self.resize(width, 900).await;
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        )
        .await;
    }

    /// Sets the size of the viewport, in pixels.
    async fn resize(&self, width: u32, height: u64) {
        let size = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.devtools("Emulation.setDeviceMetricsOverride", size).await;
    }

    /// Sends a command of Chromium's developer tools protocol.
    async fn devtools(&self, command: &str, parameters: Value) {
        self.client
            .issue_cmd(Extension("goog/cdp/execute", json!({ "cmd": command, "params": parameters })))
            .await
            .unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        _ = self.driver.wait();
    }
}

/// A command that chromedriver adds to the standard ones, as its path and its body.
#[derive(Debug)]
struct Extension(&'static str, Value);

impl WebDriverCompatibleCommand for Extension {
    fn endpoint(&self, base: &url::Url, session: Option<&str>) -> Result<url::Url, url::ParseError> {
        base.join(&format!("session/{}/{}", session.unwrap(), self.0))
    }

    fn method_and_body(&self, _: &url::Url) -> (tonic::codegen::http::Method, Option<String>) {
        (tonic::codegen::http::Method::POST, Some(self.1.to_string()))
    }
}
