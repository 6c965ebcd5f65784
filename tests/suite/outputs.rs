//! Where results are written, and what is left when that fails.

use std::fs;

use crate::common::{fails, folder, manyfit, refusal, succeeds};

const DATA: (&str, &[u8]) = ("data.csv", b"x,y\n0,1\n1,3\n2,2\n3,6\n");

#[test]
fn an_output_that_the_next_fit_would_read_is_refused() {
    let (sheet, genes) = (b"id,x\na,0\nb,1\nc,3\n", b"gene,a,b,c\ng,1,2,2\n");
    let folder =
        folder(&[DATA, ("in/a.csv", DATA.1), ("in/more/b.csv", DATA.1), ("sheet.csv", sheet), ("genes/g.csv", genes)]);
    let run = |arguments: &str| manyfit(folder.path(), &arguments.split(' ').collect::<Vec<_>>());
    succeeds(&mut run("fit data.csv y~x --save model"));
    for arguments in [
        "fit in y~x -o in/out.csv",
        "fit in y~x -o genes/../in/more/out.parquet",
        "fit in y~x --save in/model",
        "fit in/*.csv y~x -o in/out.csv",
        "fit *ata.csv y~x -o ./errata.csv",
        "fit in/*/*.csv y~x -o in/more/out.csv",
        "fit in/**/*.csv y~x -o in/out.csv",
        "fit in/**/*.csv y~x -o in/more/out.csv",
        "fit i? y~x -o in/more/out.csv",
        "fit in/* y~x --report in/page.html",
        "fit data.csv y~x --predict in -o in/out.csv",
        "fit sheet.csv g~x --matrix g=genes -o genes/out.csv",
        "predict model in -o in/out.csv",
    ] {
        fails(&mut run(arguments), 2, &["spoil the next fit"]);
    }
    let model = manyfit::fit(&*folder.path().join("in"), "y ~ x", &Default::default()).unwrap();
    assert!(refusal(model.save(folder.path().join("in/model.parquet"))).contains("spoil the next fit"));
    assert_eq!(folder.path().join("in").read_dir().unwrap().count(), 2);

    for (input, outputs) in [
        ("in", "-o in/_out.csv --report in/page.html"),
        ("in/*.csv", "-o in/out.parquet"),
        ("in/*.csv", "-o in/more/out.csv"),
        ("in/a.csv", "-o in/out.csv"),
    ] {
        let before = succeeds(&mut run(&format!("fit {input} y~x")));
        succeeds(&mut run(&format!("fit {input} y~x {outputs}")));
        assert_eq!(succeeds(&mut run(&format!("fit {input} y~x"))), before);
    }
}

#[test]
fn names_that_differ_in_case_clash_where_the_file_system_ignores_it() {
    let folder = folder(&[DATA]);
    let mut fit = manyfit(folder.path(), &["fit", "data.csv", "y ~ x", "-o", "s.parquet", "--save", "S.parquet"]);
    let ignores_case = folder.path().join("DATA.csv").exists();
    if ignores_case {
        fails(&mut fit, 2, &["same file"])
    } else {
        drop(succeeds(&mut fit))
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), if ignores_case { 1 } else { 3 });
}

#[cfg(windows)]
mod windows {
    use super::{DATA, folder, fs, manyfit, succeeds};

    /// Only a rename leaves the old content under the file's other name.
    #[test]
    fn a_file_is_replaced_by_a_rename() {
        let folder = folder(&[DATA, ("out.csv", b"earlier")]);
        let path = |name: &str| folder.path().join(name);
        fs::hard_link(path("out.csv"), path("twin.csv")).unwrap();
        succeeds(&mut manyfit(folder.path(), &["fit", "data.csv", "y ~ x", "-o", "out.csv"]));
        assert!(fs::read(path("out.csv")).unwrap().starts_with(b"target,"));
        assert_eq!(fs::read(path("twin.csv")).unwrap(), b"earlier");
    }

    #[test]
    fn the_null_device_takes_any_output() {
        let folder = folder(&[DATA]);
        let fit = ["fit", "data.csv", "y ~ x", "-o", "NUL", "--save", "nul", "--report", r"\\.\NUL"];
        assert_eq!(succeeds(&mut manyfit(folder.path(), &fit)), "");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}

#[cfg(unix)]
mod unix {
    use std::{
        fs,
        os::unix::{
            fs::{MetadataExt, PermissionsExt, chown, symlink},
            process::ExitStatusExt,
        },
        path::Path,
        process::{Command, Stdio},
    };

    use super::{DATA, fails, folder, manyfit, succeeds};

    /// A shell's `script`, in which `$0` is the binary.
    fn shell(folder: &Path, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.current_dir(folder).args(["-c", script, env!("CARGO_BIN_EXE_manyfit")]);
        command
    }

    fn read(folder: &Path, name: &str) -> String {
        fs::read_to_string(folder.join(name)).unwrap()
    }

    #[test]
    fn a_descriptor_is_written_where_it_stands() {
        let folder = folder(&[DATA]);
        let folder = folder.path();
        symlink("/dev/stdout", folder.join("link")).unwrap();
        let mut names = vec![("/dev/stdout", 1), ("/dev/stderr", 2), ("/dev/fd/7", 7), ("link", 1)];
        names.extend(cfg!(target_os = "linux").then_some(("/proc/self/fd/7", 7)));
        for (name, number) in names {
            for (flag, start) in [("-o", "target,"), ("--report", "<!doctype")] {
                for opening in [">>", ">"] {
                    let fit = format!("\"$0\" fit data.csv 'y ~ x' -q {flag} {name}");
                    let script = format!(
                        "rm -f log; (echo before >&{number}; {fit}; echo after >&{number}) {number}{opening}log"
                    );
                    succeeds(&mut shell(folder, &script));
                    let log = read(folder, "log");
                    assert!(log.starts_with(&format!("before\n{start}")) && log.ends_with("\nafter\n"), "{script}");
                }
            }
        }
        fails(&mut shell(folder, "\"$0\" fit data.csv 'y ~ x' -o /dev/stdout >> data.csv"), 2, &["is the input"]);
        fails(&mut shell(folder, "\"$0\" fit data.csv 'y ~ x' -o /dev/fd/7 7< log"), 2, &["descriptor"]);
        fails(&mut shell(folder, "\"$0\" fit data.csv 'y ~ x' -o out --report /dev/fd/3 3>&-"), 2, &["descriptor"]);
        assert_eq!(read(folder, "data.csv").as_bytes(), DATA.1);
    }

    #[test]
    fn a_replaced_file_keeps_its_owner_its_mode_and_its_links() {
        let folder = folder(&[
            DATA,
            ("own.csv", b"earlier"),
            ("short.csv", b"a"),
            ("long.csv", &[b'a'; 9000]),
            ("far/kept", b""),
        ]);
        let (folder, path) = (folder.path(), |name: &str| folder.path().join(name));
        let fit = |more: &[&str]| manyfit(folder, &[&["fit", "data.csv", "y ~ x"], more].concat());
        let table = succeeds(&mut fit(&[]));

        // Only root can give a file away.
        _ = chown(path("own.csv"), Some(1234), Some(5678));
        fs::set_permissions(path("own.csv"), fs::Permissions::from_mode(0o640)).unwrap();
        let traits = || fs::metadata(path("own.csv")).map(|own| (own.uid(), own.gid(), own.mode())).unwrap();
        let before = traits();
        succeeds(&mut fit(&["-o", "own.csv"]));
        assert_eq!((traits(), read(folder, "own.csv")), (before, table.clone()));

        symlink("far/next.csv", path("link.csv")).and_then(|()| symlink("made.csv", path("far/next.csv"))).unwrap();
        fails(&mut fit(&["-o", "link.csv", "--report", "far/made.csv"]), 2, &["same file"]);
        succeeds(&mut fit(&["-o", "link.csv"]));
        assert!(path("link.csv").is_symlink() && path("far/next.csv").is_symlink());
        assert_eq!(read(folder, "far/made.csv"), table);
        symlink("loop.csv", path("loop.csv")).unwrap();
        fails(&mut fit(&["-o", "loop.csv"]), 2, &["loop.csv", "symbolic links"]);

        for name in ["short.csv", "long.csv"] {
            let twin = format!("far/{name}");
            fs::hard_link(path(name), path(&twin)).unwrap();
            fails(&mut fit(&["-o", name, "--report", &twin]), 2, &["same file"]);
            fails(&mut fit(&["-o", name, "--weights=absent"]), 2, &["absent"]);
            assert!(read(folder, name).starts_with('a'));
            succeeds(&mut fit(&["-o", name]));
            assert_eq!([read(folder, name), read(folder, &twin)], [table.clone(), table.clone()]);
        }
        assert_eq!(folder.read_dir().unwrap().count(), 7);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_failed_write_names_its_file() {
        let folder = folder(&[DATA]);
        let fit = |more: &str| shell(folder.path(), &format!("\"$0\" fit data.csv 'y ~ x' {more}"));
        for format in ["table", "csv", "json", "parquet", "arrow"] {
            fails(&mut fit(&format!("--format {format} -o /dev/full")), 1, &["/dev/full: No space"]);
            fails(&mut fit(&format!("--format {format} > /dev/full")), 1, &["standard output: No space"]);
        }
        for flag in ["--save", "--report"] {
            fails(&mut fit(&format!("-o out.csv {flag} /dev/full")), 1, &["/dev/full: No space"]);
        }
        fails(
            &mut manyfit(folder.path(), &["generate", "--groups=3", "--output=out.csv", "--truth=/dev/full"]),
            1,
            &["/dev/full: No space"],
        );
        let model = manyfit::fit(&*folder.path().join(DATA.0), "y ~ x", &Default::default()).unwrap();
        for error in [model.save("/dev/full").unwrap_err(), model.save_report("/dev/full").unwrap_err()] {
            assert!(error.to_string().contains("/dev/full: No space"), "{error}");
        }
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_closed_pipe_spares_the_other_outputs() {
        let folder = folder(&[DATA, ("page.html", b"earlier")]);
        let cases: [(&[&str], &str, &str); 3] = [
            (&["fit", "data.csv", "y ~ x", "--report=page.html"], "page.html", "<!doctype"),
            (&["fit", "data.csv", "y ~ x", "--report=/dev/stdout", "-o", "out.csv"], "out.csv", "target,"),
            (&["generate", "--groups=3", "--truth=truth.csv"], "truth.csv", "group,"),
        ];
        for (arguments, name, start) in cases {
            let (_, closed) = std::io::pipe().unwrap();
            succeeds(manyfit(folder.path(), arguments).stdout(closed));
            assert!(read(folder.path(), name).starts_with(start));
        }
    }

    #[test]
    fn a_signal_leaves_no_draft_and_one_that_was_ignored_stays_so() {
        let folder = folder(&[]);
        let files = || folder.path().read_dir().unwrap().count();
        let signalled = |before: &str, signal: i32| {
            let script = format!("{before} exec \"$0\" fit - 'y ~ x' -q -o out.csv --report page.html");
            let child = shell(folder.path(), &script).stdin(Stdio::piped()).spawn().unwrap();
            while files() < 2 {
                std::thread::yield_now();
            }
            succeeds(&mut shell(folder.path(), &format!("kill -{signal} {}", child.id())));
            child
        };
        for signal in [libc::SIGTERM, libc::SIGHUP, libc::SIGINT] {
            // SAFETY: this installs no handler. It undoes what a `nohup` around the tests would hand down.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
            let mut child = signalled("", signal);
            let _open_input = child.stdin.take();
            assert_eq!((child.wait().unwrap().signal(), files()), (Some(signal), 0));
        }
        let mut child = signalled("trap '' HUP;", libc::SIGHUP);
        std::io::Write::write_all(&mut child.stdin.take().unwrap(), DATA.1).unwrap();
        assert!(child.wait().unwrap().success() && read(folder.path(), "out.csv").starts_with("target,"));

        fails(&mut shell(folder.path(), "ulimit -f 1; \"$0\" generate -o out.csv"), 1, &["out.csv", "too large"]);
        assert!(files() == 2 && read(folder.path(), "out.csv").starts_with("target,"));
    }
}
