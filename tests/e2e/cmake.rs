//! Tests `headroom init --cmake` and `headroom compile`, with real CMake, Ninja, Make, GCC and Clang.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::harness::{bazel::workload, host::write_script, *};

const ODD_DIR: &str = "my pro$ject";

/// A farm with one sandboxed worker that is not root, and a directory for checkouts that the worker does not see.
struct Fixture {
    _worker: Process,
    farm: Farm,
    dir: tempfile::TempDir,
    path: String,
}

impl Fixture {
    async fn new(worker_flags: &str) -> Self {
        Self::on(Farm::server("allow-unauthenticated = true"), worker_flags).await
    }

    async fn on(farm: Farm, worker_flags: &str) -> Self {
        let flags = format!("--sandbox namespaces {worker_flags}");
        let worker = farm.worker_from(unprivileged::headroom(&farm, &[]), "node", &flags).await;
        let path = format!("{}:/usr/bin:/bin", tool("cmake"));
        Self { _worker: worker, farm, dir: tempfile::tempdir().unwrap(), path }
    }

    /// Returns a command that runs `script` in the directory `dir`, in which `headroom` reaches the farm.
    fn sh(&self, dir: &str, script: &str) -> Command {
        let (mut command, dir) = (Command::new("sh"), self.dir.path().join(dir));
        fs::create_dir_all(&dir).unwrap();
        command.args([
            "-ec",
            &format!("exec 2>&1; headroom() {{ \"$0\" \"$@\"; }}; {script}"),
            program_under_test(),
        ]);
        command
            .env_clear()
            .env("PATH", &self.path)
            .env("HOME", self.dir.path())
            .env("LANG", "C.UTF-8")
            .current_dir(dir);
        self.farm.set_connection_env(&mut command);
        command
    }

    /// Runs `script`, which must succeed, and returns all that it has printed.
    fn run(&self, dir: &str, script: &str) -> String {
        let output = self.sh(dir, script).output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(output.status.success(), "{script}:\n{printed}");
        printed
    }

    fn check_out(&self, dir: &str) {
        self.run(dir, &format!("cp -R '{}'/. .; headroom init --cmake", workload("cmake").display()));
    }

    /// Runs `script`, and returns what it printed and how many actions the farm executed for it.
    async fn count(&self, dir: &str, script: &str) -> (String, u64) {
        let before = self.farm.counts().await.executed;
        let printed = self.run(dir, script);
        (printed, self.farm.counts().await.executed - before)
    }

    /// Reads the files beneath `dir` that a compiler has written.
    fn products(&self, dir: &str) -> BTreeMap<PathBuf, Digest> {
        let is_product = |path: &PathBuf| {
            path.extension().is_some_and(|suffix| ["o", "d", "dwo", "su"].iter().any(|own| suffix == *own))
        };
        let products = files_under(&self.dir.path().join(dir)).into_iter().filter(is_product);
        products.map(|path| (path.clone(), DigestFunction::Sha256.digest(&fs::read(path).unwrap()))).collect()
    }
}

/// Keeps the lines that the compiler has printed.
fn diagnostics(log: &str) -> Vec<&str> {
    log.lines()
        .filter(|line| line.contains("warn") && !line.contains("Building") || line.contains(" | "))
        .collect()
}

#[tokio::test]
async fn ninja_and_make_give_the_local_objects_depfiles_and_warnings() {
    let fixture = Fixture::new("").await;
    fixture.check_out(ODD_DIR);
    for (generator, options, build) in [
        ("Ninja", "-DCMAKE_BUILD_TYPE=Release", "ninja -C build -j200 -d keepdepfile"),
        ("Unix Makefiles", "-DCMAKE_BUILD_TYPE=Debug", "make -C build -j200"),
        (
            "Ninja",
            "-DCMAKE_BUILD_TYPE=Debug -DHEADROOM_RELATIVE_PATHS=ON",
            "ninja -C build -j200 -d keepdepfile",
        ),
    ] {
        let script = |more| {
            format!(
                "rm -rf build; cmake -B build -G '{generator}' {options} {more}; {build}; ctest --test-dir build"
            )
        };
        let (local_log, executed) = fixture.count(ODD_DIR, &script("-DHEADROOM=OFF")).await;
        let local = fixture.products(&format!("{ODD_DIR}/build"));
        assert_eq!((executed, local.len()), (0, 6));
        let (log, executed) = fixture.count(ODD_DIR, &script("")).await;
        assert_eq!((executed, fixture.products(&format!("{ODD_DIR}/build"))), (3, local), "{options}: {log}");
        assert_contains(&log, &["unused variable ‘unused’", "100% tests passed"]);
        assert_eq!(diagnostics(&log), diagnostics(&local_log));
    }
    assert_contains(&fixture.run("", "headroom explain warns.cc"), &["src/warns.cc", "succeeded"]);
    let bwrap = Path::new(&tool("bwrap")).with_file_name("");
    let script = format!(
        "headroom reproduce warns.cc again; PATH=$PATH:{} again/run.sh; find again -name '*.o'",
        bwrap.display()
    );
    assert_contains(&fixture.run("", &script), &["unused variable", "warns.cc.o"]);
}

#[tokio::test]
async fn another_checkout_shares_every_object_that_does_not_hold_its_path() {
    let fixture = Fixture::new("").await;
    let script = |build: &str, options: &str| {
        format!("cmake -B {build} -G Ninja {options}; ninja -C {build}; {build}/example")
    };
    let relative = "-DCMAKE_BUILD_TYPE=Debug -DHEADROOM_RELATIVE_PATHS=ON";
    for dir in ["first", "somewhere/else"] {
        fixture.check_out(dir);
    }
    assert_eq!(fixture.count("first", &script("build", "")).await.1, 3);
    let (log, executed) = fixture.count("somewhere/else", &script("../out", "")).await;
    assert_eq!(executed, 1, "{log}");
    assert_contains(&log, &["somewhere/else/src/warns.cc:6:", "somewhere/else/src/main.cc\n"]);

    assert_eq!(fixture.count("first", &script("debug", relative)).await.1, 3);
    assert_eq!(fixture.count("somewhere/else", &script("debug", relative)).await.1, 0);
    let again = fixture.run("first", "headroom init --cmake; cat PreLoad.cmake");
    assert_eq!((again.contains("Nothing had to change"), again.matches("include(").count()), (true, 1));
}

#[tokio::test]
async fn checkouts_that_are_reached_through_links_share_their_debug_objects() {
    let fixture = Fixture::new("").await;
    for (dir, expected) in [("one", 3), ("another", 0)] {
        fixture.check_out(&format!("disk/{dir}"));
        let options = "-DCMAKE_BUILD_TYPE=Debug -DHEADROOM_RELATIVE_PATHS=ON";
        let script = format!(
            "ln -s disk/{dir} {dir}; cmake -S {dir} -B {dir}/build -G Ninja {options}; ninja -C {dir}/build"
        );
        let (log, executed) = fixture.count("", &script).await;
        assert_eq!(executed, expected, "{log}");
    }
    let remote = fixture.products("disk/another");
    fixture.run("", "cmake -B another/build -S another -DHEADROOM=OFF; ninja -C another/build");
    assert_eq!(fixture.products("disk/another"), remote);
}

#[tokio::test]
async fn a_project_keeps_building_with_launchers_of_its_own_and_with_the_set_up_removed() {
    let fixture = Fixture::new("").await;
    fixture.check_out("p");
    let ccache =
        format!(r#"set_property(GLOBAL PROPERTY RULE_LAUNCH_COMPILE "CCACHE_CPP2=yes {}")"#, tool("ccache"));
    for (line, phrase, expected) in [
        ("set(CMAKE_CXX_COMPILER_LAUNCHER nice)\nadd_library(more src/warns.cc)", "has the launcher nice", 3),
        (
            &format!("{ccache}\nunset(CMAKE_CXX_COMPILER_LAUNCHER)\nadd_library(most src/warns.cc)"),
            "on the farm",
            1,
        ),
    ] {
        fixture.run("p", &format!("printf '%s\\n' '{line}' >>CMakeLists.txt"));
        let (log, executed) = fixture
            .count("p", "cmake -B ../build -G Ninja; ninja -C ../build; ninja -C ../build -d explain")
            .await;
        assert_eq!(executed, expected, "{log}");
        assert_contains(&log, &[phrase, "no work to do"]);
    }
    let scoped = format!(
        r"mkdir sub; echo 'int a;' >sub/a.c; echo 'int b;' >sub/b.c; echo 'add_subdirectory(sub)' >>CMakeLists.txt
        printf '%s\n' 'set_property(DIRECTORY PROPERTY RULE_LAUNCH_COMPILE {0})' 'add_library(a a.c)' 'add_library(b b.c)' \
          'set_property(TARGET b PROPERTY RULE_LAUNCH_COMPILE {0})' 'add_library(headers INTERFACE)' >sub/CMakeLists.txt
        ninja -C ../build",
        tool("ccache")
    );
    let (log, executed) = fixture.count("p", &scoped).await;
    assert_eq!(executed, 2, "{log}");
    let (log, executed) =
        fixture.count("p", "rm -r .headroom PreLoad.cmake; echo >>src/plain.c; ninja -C ../build").await;
    assert!(executed == 0 && !log.contains("Headroom"), "{log}");
}

#[tokio::test]
async fn each_kind_of_compile_gives_what_the_compiler_gives_alone() {
    let farm = Farm::server("allow-unauthenticated = true");
    let (clang, copy) = (tool("clang"), farm.path("clang").display().to_string());
    output_of(Command::new("sh").args(["-c", r#"cp -a --link "$0" "$1" || cp -a "$0" "$1""#, &clang, &copy]));
    let fixture = Fixture::on(farm, &format!("--expose {copy}")).await;
    fixture.run(
        "",
        r#"mkdir -p p/src p/out deps/include; ln -s p link; cd p
        echo '#define DEP 1' >../deps/include/dep.h; echo '#define UP 2' >up.h; touch src/optional.h; echo text >out/data
        printf '#include <dep.h>\n#include "../up.h"\nint f() { int unused; return DEP + UP; }\n' >src/a.cc
        printf '#include "%s/src/a.cc"\n' "$PWD" >src/unity.cc
        echo 'unsigned long size() { return __builtin_strlen(__builtin_FILE()); }' >src/name.cc
        echo 'const char *f() { auto l = [] {}; return [](auto) { return __PRETTY_FUNCTION__; }(l); }' >src/lambda.cc
        echo 'template <class T> constexpr int n(T) { return sizeof __PRETTY_FUNCTION__; } int size = n([] {});' >src/folded.cc
        printf '#if __has_include("optional.h")\nint has;\n#endif\n' >src/probe.cc
        echo 'asm(".incbin \"data\"");' >src/incbin.c
        echo 'int f() { return undeclared; }' >src/broken.cc"#,
    );
    let dependency = "-Wall -isystem $HOME/deps/include";
    let cases = [
        (format!("{dependency} -O2 -MMD -MP -c $HOME/p/src/a.cc"), ""),
        (format!("{dependency} -g -MD -c ../src/a.cc -o ../elsewhere.o"), ""),
        (format!("{dependency} -g -gsplit-dwarf -fstack-usage -c $HOME/link/src/a.cc"), ""),
        (format!("{dependency} -g -gz -c $HOME/p/src/a.cc"), ""),
        (format!("{dependency} -g -ffile-prefix-map=$HOME=/x -c $HOME/p/src/a.cc"), ""),
        (format!("{dependency} -fsanitize=undefined -c $HOME/p/src/unity.cc"), ""),
        (format!("{dependency} -c $HOME/p/src/unity.cc"), ""),
        ("-O2 -c $HOME/p/src/name.cc".into(), ""),
        ("-c $HOME/p/src/lambda.cc".into(), ""),
        ("-std=c++17 -O2 -c $HOME/p/src/folded.cc".into(), ""),
        ("-c $HOME/p/src/probe.cc".into(), "preprocesses differently"),
        ("-x c -c ../src/incbin.c".into(), "includes a file"),
        ("-march=native -c ../src/name.cc".into(), "-march=native"),
        ("-c ../src/broken.cc".into(), ""),
        ("-c ../src/absent.cc".into(), ""),
    ];
    for compiler in ["g++".into(), format!("{copy}/bin/clang++")] {
        for (arguments, reason) in &cases {
            let script = |launcher| {
                format!(
                    "rm -f ../*.[od] *.[od] *.dwo *.su; {launcher} {compiler} {arguments} || echo failed $?"
                )
            };
            let expected = (fixture.run("p/out", &script("")), fixture.products("p"));
            let (printed, executed) =
                fixture.count("p/out", &script("headroom compile --source-dir .. --build-dir .")).await;
            let (notice, rest): (Vec<_>, Vec<_>) =
                printed.split_inclusive('\n').partition(|line| line.starts_with("headroom: "));
            assert_eq!((rest.concat(), fixture.products("p")), expected, "{compiler} {arguments}");
            // Clang lists a header that is only looked for, so the worker gets it.
            let reason = if compiler != "g++" && arguments.contains("probe") { "" } else { reason };
            assert_eq!(notice.is_empty(), reason.is_empty(), "{compiler} {arguments}: {printed}");
            assert_contains(&notice.concat(), &[reason]);
            assert!(
                executed > 0 || !reason.is_empty() || printed.contains("failed"),
                "{compiler} {arguments}"
            );
        }
    }
}

#[tokio::test]
async fn a_client_whose_compiler_or_farm_is_not_there_is_told_and_builds_all_the_same() {
    let farm = Farm::server("allow-unauthenticated = true");
    fs::create_dir(farm.path("site")).unwrap();
    let flags = format!("--expose {}", farm.path("site").display());
    let mut fixture = Fixture::on(farm, &flags).await;
    let own = fixture.dir.path().join("own/g++");
    fs::create_dir(own.parent().unwrap()).unwrap();
    write_script(&own, r#"g++ "$@" 2>&1 | sed 's/Debian/Private/'"#);
    fixture.check_out("p");
    let warning = fixture.run("p", "CXX=$HOME/own/g++ headroom init --cmake");
    fs::write(fixture.dir.path().join("p/a.cc"), "int a;").unwrap();
    assert_contains(&warning, &["warning: ", "own/g++ here is", "but pool \"default\" has gcc version"]);
    let printed = fixture.run("p", "headroom compile $HOME/own/g++ -c a.cc; rm a.o");
    assert_contains(
        &printed,
        &["a.cc is compiled on this host, since the pool's workers have no /", "own/g++"],
    );

    // This wrapper is on the worker too, but the variables that it reads are not.
    let shared = fixture.farm.path("site/g++");
    write_script(
        &shared,
        r#"[ "$1$SITE_NAME" = --versionother ] && echo 'g++ (Other) 99'; exec g++ $SITE_FLAGS "$@""#,
    );
    let compile = |variable| {
        fixture.run("p", &format!("export {variable}; headroom compile {} -c a.cc; rm a.o", shared.display()))
    };
    assert_eq!(compile("SITE_FLAGS="), "");
    assert_contains(&compile("SITE_NAME=other"), &["the pool's compiler differs", "g++ (Other) 99"]);
    assert_contains(&compile("SITE_FLAGS=-fcommon"), &["the compiler takes flags from this host"]);

    fixture.farm.server.end(rustix::process::Signal::INT);
    assert_contains(&fixture.run("p", "headroom compile g++ -c a.cc; rm a.o"), &["is not available"]);
    assert_contains(
        &error_of(fixture.farm.command("init --cmake").arg(Path::new("/"))),
        &["is not in a CMake project"],
    );
}

#[tokio::test]
async fn only_a_few_commands_run_on_this_host_at_once() {
    let fixture = Fixture::new("").await;
    let lists = r"cmake_minimum_required(VERSION 3.16)
project(busy C)
foreach(number RANGE 1 8)
  add_custom_command(OUTPUT made${number} COMMAND sh ${CMAKE_SOURCE_DIR}/work.sh COMMAND touch made${number})
  add_custom_target(custom${number} ALL DEPENDS made${number})
  add_executable(program${number} main.c)
  set_property(TARGET program${number} PROPERTY C_LINKER_LAUNCHER sh ${CMAKE_SOURCE_DIR}/work.sh)
endforeach()";
    // Each command waits until two have started, and what it starts itself must not wait for its slot.
    let work = r#"touch $HOME/running/$$; ls $HOME/running | wc -l >>$HOME/counts
until [ $(wc -l <$HOME/counts) -ge 2 ]; do sleep 0.01; done
$PROGRAM compile true; rm $HOME/running/$$; "$@""#;
    fixture.run("p", "mkdir ../running; echo 'int main() {}' >main.c");
    for (name, text) in [("p/CMakeLists.txt", lists), ("p/work.sh", work)] {
        fs::write(fixture.dir.path().join(name), text).unwrap();
    }
    let counts = fixture.run("p", "export HEADROOM_LOCAL_JOBS=2 PROGRAM=$0; { headroom init --cmake; cmake -B build -G Ninja; ninja -C build -j200; } >log || cat log; sort ../counts");
    assert_eq!((counts.lines().count(), counts.lines().last()), (16, Some("2")), "{counts}");
}

#[tokio::test]
#[ignore = "make test-llvm runs it"]
async fn llvm_builds_on_a_small_worker_and_passes_its_tests_and_a_second_checkout_executes_nothing() {
    let fixture = Fixture::new("--slots 4 --memory 700M").await;
    let script = |build: &str| {
        format!(
            "'{}' .; headroom init --cmake llvm; cmake -S llvm -B {build} -G Ninja -DCMAKE_BUILD_TYPE=Release \
             -DCMAKE_CXX_FLAGS_RELEASE='-O1 -DNDEBUG' -DLLVM_TARGETS_TO_BUILD= -DLLVM_INCLUDE_BENCHMARKS=OFF; \
             ninja -C {build} -j200 llvm-tblgen FileCheck count not",
            workload("llvm.sh").display()
        )
    };
    let (log, executed) = fixture.count("first", &script("build")).await;
    assert!(!log.contains("headroom: "), "{log}");
    let counts = fixture.farm.counts().await;
    println!("{executed} compiles ran on the farm: {counts:?}");
    assert!(counts.parked + counts.evicted > 0 && counts.failed == 0);
    let (log, executed) = fixture.count("another/place", &script("../out")).await;
    assert_eq!(executed, 0, "{log}{}", output_of(&mut fixture.farm.command("history --limit 1000")));
    let objects = |dir| {
        fixture.products(dir).into_iter().filter(|(path, _)| path.to_string_lossy().ends_with(".cpp.o"))
    };
    assert!(
        objects("first/build").map(|(_, digest)| digest).eq(objects("another/out").map(|(_, digest)| digest))
    );
    // This program, which the tests need, prints the paths of its checkout and so cannot be shared.
    assert_eq!(fixture.count("another/out", "ninja llvm-config").await.1, 1);
    println!("{}", fixture.run("another/out", "bin/llvm-lit -s ../place/llvm/test/TableGen ../place/llvm/test/FileCheck >log 2>&1; tail -n 4 log"));
    let heavy = "utils/TableGen/CMakeFiles/llvm-tblgen.dir/GlobalISelEmitter.cpp.o";
    fixture.run(
        "another/out",
        &format!("mv {heavy} remote; cmake -DHEADROOM=OFF .; ninja {heavy}; cmp {heavy} remote"),
    );
}
