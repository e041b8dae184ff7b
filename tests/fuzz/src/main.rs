//! Fuzzes the parser that `PARSER` names. No parser may panic, and what a parser accepts must be valid.

#![no_main]
#![allow(clippy::unwrap_used, clippy::panic, reason = "a panic is how a finding is reported")]

// These parsers are private to their crates. Including their files also spares the fuzzer a build of RocksDB.
#[allow(dead_code, reason = "only the parser is used")]
#[path = "../../../server/src/assets/allow.rs"]
mod allow;
#[allow(dead_code, reason = "only the parser is used")]
#[path = "../../../cli/compile/src/arguments.rs"]
mod arguments;
#[path = "../../../server/src/build_events/mod.rs"]
mod build_events;
#[allow(dead_code, reason = "only the parser is used")]
#[path = "../../../server/src/assets/checksum.rs"]
mod checksum;
#[path = "../../../cli/compile/src/depfile.rs"]
mod depfile;
#[path = "../../../server/src/invocations/output.rs"]
mod invocations;

use std::sync::LazyLock;

use headroom_proto::{
    ByteSize, DigestFunction,
    bep::{self, build_event::Payload},
    directory::{self, Node},
    platform::{Facts, Requirements},
    reapi,
    resource::{BlobName, HttpName, UploadName},
};
use prost::Message;

static PARSER: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("PARSER").as_deref() {
    Ok("names") => |data| names(&String::from_utf8_lossy(data)),
    Ok("requirements") => |data| requirements(&String::from_utf8_lossy(data)),
    Ok("sizes") => |data| sizes(&String::from_utf8_lossy(data)),
    Ok("trees") => trees,
    Ok("downloads") => |data| downloads(&String::from_utf8_lossy(data)),
    Ok("events") => events,
    Ok("compiles") => |data| compiles(&String::from_utf8_lossy(data)),
    _ => panic!("set PARSER to names, requirements, sizes, trees, downloads, events or compiles"),
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| PARSER(data));

/// Checks that a resource name or HTTP path which parses is unchanged by printing it and parsing it again.
fn names(text: &str) {
    if let Ok(name) = BlobName::parse(text) {
        assert_eq!(BlobName::parse(&name.to_read()), Ok(name));
    }
    if let Ok(name) = UploadName::parse(text) {
        assert_eq!(UploadName::parse(&name.blob.to_write(&name.id)), Ok(name));
    }
    if let Ok(Some((instance, name))) = HttpName::parse(text) {
        let rest = match &name {
            HttpName::Result(digest) => format!("ac/{}", digest.short(64)),
            HttpName::Blob(digest) => format!("cas/{}", digest.short(64)),
            HttpName::Value(key) => format!("kv/{key}"),
        };
        assert_eq!(HttpName::parse(&format!("/{}{rest}", instance.prefix())), Ok(Some((instance, name))));
    }
}

/// Checks that the order of platform properties does not matter, and that they print with no control characters.
fn requirements(text: &str) {
    let pairs: Vec<_> = text.split(';').filter_map(|pair| pair.split_once('=')).collect();
    let property =
        |&(name, value): &(&str, &str)| reapi::platform::Property { name: name.into(), value: value.into() };
    let mut properties: Vec<_> = pairs.iter().map(property).collect();
    let parsed = Requirements::parse(&properties).ok();
    properties.reverse();
    assert_eq!(Requirements::parse(&properties).ok(), parsed, "their order matters");
    if let Some(parsed) = parsed {
        assert!(!parsed.to_string().chars().any(char::is_control));
        parsed.constraints.met_by(&Facts::parse(pairs).unwrap_or_default());
    }
}

/// Checks that case and spaces do not change a size, and that a printed size parses to nearly the same value.
fn sizes(text: &str) {
    if let Ok(size) = text.parse::<ByteSize>() {
        assert_eq!(format!(" {} ", text.to_ascii_uppercase()).parse(), Ok(size));
        let shown: ByteSize = ByteSize(size.0 / 2).to_string().parse().unwrap();
        assert!(shown.0.abs_diff(size.0 / 2) <= size.0 / 200 + 1);
    }
}

/// Checks that Headroom's parsers of `Directory` and `Tree` messages agree with prost, and accept no unsafe file
/// name.
fn trees(data: &[u8]) {
    let (function, decoded) = (DigestFunction::Sha256, reapi::Directory::decode(data));
    if let Ok(entries) = directory::parse(function, data) {
        assert!(
            entries.keys().all(|name| !matches!(&**name, "" | "." | "..") && !name.contains(['/', '\0']))
        );
        // Fields that Headroom has no use for can be malformed without its noticing.
        if let Ok(decoded) = decoded {
            assert_eq!(
                entries.len(),
                decoded.files.len() + decoded.directories.len() + decoded.symlinks.len()
            );
            for file in decoded.files {
                let digest = function.parse(file.digest.as_ref(), "digest").unwrap();
                assert_eq!(entries[&file.name], Node::File { digest, executable: file.is_executable });
            }
        }
    }
    if let (Ok(files), Ok(tree)) = (directory::files_in_tree(function, data), reapi::Tree::decode(data)) {
        for file in tree.root.iter().chain(&tree.children).flat_map(|directory| &directory.files) {
            assert!(files.contains(&function.parse(file.digest.as_ref(), "digest").unwrap()));
        }
    }
}

/// Checks that a checksum is unchanged by printing it, and that a rule with no `*` in its host allows no other site.
/// The first line is the rule, and the rest is the URL.
fn downloads(text: &str) {
    if let Ok(checksum) = text.parse::<checksum::Checksum>() {
        assert_eq!(checksum.to_string().parse(), Ok(checksum));
    }
    let (pattern, url) = text.split_once('\n').unwrap_or_default();
    if let (Ok(rule), Ok(url), Ok(site)) = (pattern.parse(), url.parse(), url::Url::parse(pattern.trim()))
        && allow::allows(&[rule], &url)
        && !site.host_str().unwrap().starts_with('*')
    {
        assert_eq!(url.origin(), site.origin());
    }
}

/// Checks that no event panics, and that a variable's value is taken out of any output, wherever the events divide it.
fn events(data: &[u8]) {
    const VALUE: &str = "a-planted-value";
    let mut collector = build_events::Collector::default();
    let (before, after) = data.split_at(data.len() / 2);
    let (start, end) = VALUE.split_at(data.len() % VALUE.len());
    let progress = |stderr| Payload::Progress(bep::Progress { stderr });
    for payload in [
        Payload::UnstructuredCommandLine(bep::UnstructuredCommandLine {
            args: vec![format!("--client_env=A={VALUE}")],
        }),
        Payload::OptionsParsed(bep::OptionsParsed::default()),
        progress(format!("ERROR: {}{start}", String::from_utf8_lossy(before))),
        progress(format!("{end}{}\n", String::from_utf8_lossy(after))),
    ] {
        let event = bep::BuildEvent { id: Some(bep::BuildEventId::default()), payload: Some(payload) };
        collector.add(&event.encode_to_vec());
    }
    assert!(!collector.report().errors.contains(VALUE));
    collector.add(data);
    assert!(!collector.tool.contains(char::is_control));
    collector.finish();
    collector.report();
}

/// Checks that a compile's source is among its arguments, and that the names in a depfile survive a compiler's escapes.
fn compiles(text: &str) {
    let words: Vec<_> = text.split(' ').map(std::ffi::OsString::from).collect();
    if let Some(parsed) = arguments::Arguments::parse(&words) {
        assert!(parsed.common.contains(&parsed.source) && parsed.outputs()[0] == parsed.object);
        _ = (parsed.why_local(), parsed.mapped_prefixes("debug"));
    }
    _ = depfile::prerequisites(text);
    let names: Vec<_> = text.split(['\n', '\t', '\\']).filter(|name| !name.is_empty()).collect();
    let escaped: Vec<_> =
        names.iter().map(|name| name.replace('$', "$$").replace(' ', "\\ ").replace('#', "\\#")).collect();
    assert_eq!(depfile::prerequisites(&format!("a.o: {}\n", escaped.join(" \\\n "))).unwrap(), names);
}
