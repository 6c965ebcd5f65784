//! Where results are written, and what is left when that fails.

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

    use crate::common::{fails, folder, manyfit, succeeds};

    const DATA: (&str, &[u8]) = ("data.csv", b"x,y\n0,1\n1,3\n2,2\n3,6\n");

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

        fails(&mut shell(folder.path(), "ulimit -f 1; \"$0\" generate -o out.csv"), 1, &["too large"]);
        assert!(files() == 2 && read(folder.path(), "out.csv").starts_with("target,"));
    }
}
