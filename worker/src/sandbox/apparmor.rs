//! Words the fix for hosts such as Ubuntu 24.04, where AppArmor lets only listed programs use user namespaces.

use std::path::Path;

use crate::facts::Probe;

/// The profile that the packages ship.
const PROFILE: &str = include_str!("../../../deploy/apparmor/headroom");
const RESTRICTION_SYSCTL: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";

/// Returns the commands that let `program` use user namespaces, if AppArmor is what forbids that. This blocks.
pub fn userns_hint(probe: &Probe, program: &Path) -> Option<String> {
    probe.text(RESTRICTION_SYSCTL).filter(|setting| setting.trim() == "1")?;
    // These characters would end the quotes around the path, or make a pattern of it. `?` matches any one.
    let path = program.to_string_lossy().replace(|c: char| c.is_control() || "\"'\\*[]{}^@".contains(c), "?");
    let rules = PROFILE.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let rules = rules.map(|line| {
        if line.starts_with("profile ") {
            format!("profile headroom \"{path}\" flags=(unconfined) {{")
        } else {
            line.trim().into()
        }
    });
    Some(format!(
        "AppArmor keeps this program from using user namespaces. An administrator can allow that with:\n  \
         echo '{}' | sudo tee /etc/apparmor.d/headroom\n  \
         sudo apparmor_parser --replace /etc/apparmor.d/headroom",
        rules.collect::<Vec<_>>().join(" ")
    ))
}
