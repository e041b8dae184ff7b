//! Tests `headroom audit` on binaries that the test builds.

use std::{fs, io::Write};

use serde_json::json;

use crate::harness::{
    host::{FakeHost, compile},
    *,
};

#[tokio::test]
async fn audit_names_what_each_pool_lacks() {
    let old = FakeHost::new().library("/lib64/libm.so.6", &["GLIBC_2.17"]);
    let new = FakeHost::new()
        .library("/lib64/libm.so.6", &["GLIBC_2.17", "GLIBC_2.22"])
        .library("/lib64/libcufft.so.10", &[]);
    let farm = Farm::server("[pools.later]");
    for (pool, flags) in [("old", old.flag()), ("new", new.flag()), ("power", "--fact arch=ppc".into())] {
        // The worker is dropped at once, since the server remembers a pool after its workers have gone.
        farm.worker(pool, &format!("--pool {pool} {flags}")).await;
    }
    let built = FakeHost::new().library("/libs/libown.so.1", &["OWN_1"]);
    let libraries =
        [new.path("lib64/libm.so.6"), new.path("lib64/libcufft.so.10"), built.path("libs/libown.so.1")];
    let libraries = libraries.map(|path| path.display().to_string()).join(" ");
    let flags = format!("-shared -fPIC -nostdlib -Wl,--no-as-needed,-rpath,$ORIGIN/libs {libraries}");
    compile(&built.path("ext.so"), "int f1(void); int g(void) { return f1(); }", &flags);
    let mut wheel = zip::ZipWriter::new(fs::File::create(built.path("a.whl")).unwrap());
    for name in ["ext.so", "libs/libown.so.1"] {
        wheel.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        wheel.write_all(&fs::read(built.path(name)).unwrap()).unwrap();
    }
    wheel.finish().unwrap();

    let audit =
        |file: &str, flags: &str| farm.command(&format!("audit {} {flags}", built.path(file).display()));
    for file in ["a.whl", "ext.so"] {
        assert_contains(
            &output_of(&mut audit(file, "")),
            &[
                "2 binaries, needing up to GLIBC_2.22",
                "pool \"later\": unknown",
                "pool \"new\": loads\n",
                "pool \"old\": will not load\n  there is no libcufft.so.10, needed by ext.so\n  \
                 libm.so.6 lacks GLIBC_2.22 (it has GLIBC_2.17), needed by ext.so for f1\n",
                "the pool is ppc64le, not ",
            ],
        );
        assert_eq!(audit(file, "--pool old").output().unwrap().status.code(), Some(6));
        assert_eq!(
            json_of(&mut audit(file, "--pool NEW"))["pools"],
            json!([{"pool": "new", "loads": true, "lacks": []}])
        );
    }

    compile(
        &built.path("fixed.so"),
        "",
        &format!("-shared -nostdlib -Wl,--no-as-needed,-rpath,/sw/lib {libraries}"),
    );
    assert_contains(
        &json_of(&mut audit("fixed.so", "--pool new")).to_string(),
        &[r#""loads":null"#, r#""unless_in":["/sw/lib"]"#],
    );

    for (file, length, phrase) in
        [("a.whl", 500, "wheel is damaged"), ("ext.so", 500, "cut short"), ("ext.so", 2, "neither a wheel")]
    {
        fs::write(built.path("short"), &fs::read(built.path(file)).unwrap()[..length]).unwrap();
        assert_contains(&error_of(&mut audit("short", "")), &[phrase]);
    }
    assert_contains(&error_of(&mut audit("libs", "")), &["not a file"]);
}
