//! Tests that Python cells behave as they do in a notebook.

use std::path::Path;
use std::process::Command;

use berth_tests::{run, tool};

use super::transfer::pieces;
use super::*;

#[tokio::test]
async fn cells_have_values_and_share_their_state() {
    let sandbox = Fixture::start().await;
    sandbox.sh("echo 'answer = 42' > mine.py").await;
    let cells = [
        ("", "", ""),
        ("None", "", ""),
        ("'é'", "'é'", ""),
        ("_ * 2", "'éé'", ""),
        ("1 + 1;", "", ""),
        ("\u{feff}x = 1\r\nif x:\r\n    x += 1\r\nx\r\n", "2", ""),
        ("print('no newline', end='')", "", "no newline"),
        ("import mine; mine.answer, __name__", "(42, '__main__')", ""),
        ("import asyncio\nqueue = asyncio.Queue()\nawait queue.put(5)", "", ""),
        (
            "async for _ in (n async for n in (await asyncio.sleep(0, m) for m in [1])): pass\nawait queue.get()",
            "5",
            "",
        ),
        ("asyncio.run(asyncio.sleep(0, 'own loop'))", "'own loop'", ""),
        ("await asyncio.sleep(0, 'ours again')", "'ours again'", ""),
        (
            "def square(n): return n * n\nimport inspect; print(inspect.getsource(square))",
            "",
            "def square(n): return n * n\n\n",
        ),
        (
            "import multiprocessing\nwith multiprocessing.Pool(2) as pool: squares = pool.map(square, [2, 3])\nsquares",
            "[4, 9]",
            "",
        ),
        ("from __future__ import annotations", "", ""),
        ("def typed(a: Undefined): pass", "", ""),
        ("import os\nif pid := os.fork(): os.waitpid(pid, 0)\n'once'", "'once'", ""),
        ("import ctypes; ctypes.CDLL(None).write(1, b'from C', 6);", "", "from C"),
        ("%matplotlib inline\n%cd /tmp\nfor _ in range(2):\n    !pwd", "", "/tmp\n/tmp\n"),
        ("import sys; sys.stdout.close(); os.close(2)", "", ""),
        ("print('\\udcff mended')", "", "\\udcff mended\n"),
    ];
    for (code, result, stdout) in cells {
        let got = sandbox.py(code).await;
        let expected = RunPythonResponse {
            result: result.into(),
            stdout: stdout.into(),
            ..Default::default()
        };
        assert_eq!(RunPythonResponse { execution_id: String::new(), ..got }, expected, "{code}");
    }
    let long = sandbox.py("'a' + 'x' * 10**7 + 'z'").await.result;
    assert!(long.len() < 70_000 && long.starts_with("'ax") && long.ends_with("xz'"));

    let other = request!(RunPythonRequest { code: "'x' in dir()", interpreter: "other" });
    let fresh = request!(RunPythonRequest { code: "'x' in dir()", restart: true });
    for request in [other, fresh] {
        assert_eq!(sandbox.api().run_python(request).await.unwrap().into_inner().result, "False");
    }
}

#[tokio::test]
async fn errors_show_the_users_lines_and_keep_the_interpreter() {
    let sandbox = Fixture::start().await;
    sandbox.py("def fail():\n    raise ValueError('bad')").await;
    let traceback = "Traceback (most recent call last):
  File \"<cell 2>\", line 2, in <module>
    fail()
  File \"<cell 1>\", line 2, in fail
    raise ValueError('bad')
ValueError: bad
";
    let expected = PythonError {
        name: "ValueError".into(),
        message: "bad".into(),
        traceback: traceback.into(),
    };
    assert_eq!(sandbox.py("x = 1\nfail()").await.error, Some(expected));

    let cells = [
        ("x = 2\ndef broken(:", "SyntaxError"),
        ("x = 2\nreturn", "SyntaxError"),
        ("exit(3)", "SystemExit"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("def deep(): deep()\ndeep()", "RecursionError"),
        ("class Mute(Exception):\n    def __str__(self): raise self\nraise Mute", "Mute"),
        ("class Shy:\n    def __repr__(self): 1 / 0\nShy()", "ZeroDivisionError"),
        ("import asyncio\nawait asyncio.sleep(0)\nfail()", "ValueError"),
    ];
    for (code, name) in cells {
        let error = sandbox.py(code).await.error.unwrap();
        assert_eq!(error.name, name);
        assert!(!error.traceback.contains("driver.py"), "{}", error.traceback);
    }
    assert_eq!(sandbox.py("x").await.result, "1");

    let crash = sandbox.py("print('last words'); import ctypes; ctypes.string_at(0)").await;
    assert_eq!((crash.stdout.as_str(), crash.interpreter_restarted), ("last words\n", true));
    assert!(crash.error.unwrap().message.contains("status 139"));
    assert!(!sandbox.py("1").await.interpreter_restarted);
}

#[tokio::test]
async fn a_cancel_keeps_the_state_unless_the_cell_will_not_stop() {
    let sandbox = Fixture::start().await;
    sandbox.py("import asyncio, os, subprocess, time; x = 1; earlier = subprocess.Popen(['sleep', '1001'])").await;
    let cancel = async |id: &str, code: &str| {
        let cell = request!(RunPythonRequest { code: code, execution_id: id });
        sandbox.stream(Execution::Python(cell.clone()), 0).await.next_stdout().await;
        sandbox.cancel(id).await;
        sandbox.api().run_python(cell).await.unwrap().into_inner()
    };
    let waits = [
        "time.sleep(1000)",
        "os.system('sleep 1000')",
        "subprocess.run(['setsid', '-w', 'sleep', '1000'])",
        "await asyncio.sleep(1000)",
    ];
    for (id, wait) in waits.iter().enumerate() {
        let result = cancel(&id.to_string(), &format!("print('ready')\n{wait}\nx = 2")).await;
        assert_eq!(
            (result.cancelled, result.interpreter_restarted, result.error),
            (true, false, None)
        );
    }
    assert_eq!(sandbox.py("await asyncio.sleep(0, x)").await.result, "1");
    assert_eq!(sandbox.sh("ps -o args= -C sleep").await, "sleep 1001\n");

    let stubborn =
        "while True:\n    try: print('ready'); time.sleep(1000)\n    except BaseException: pass";
    assert!(cancel("stubborn", stubborn).await.interpreter_restarted);
    assert_eq!(sandbox.py("'x' in dir()").await.result, "False");
}

/// Puts the real packages where `pip install --user` would, since the sandbox has no network.
async fn install_matplotlib_and_pandas(sandbox: &Fixture) {
    let version =
        sandbox.py("import sys; print(*sys.version_info[:2], sep='.', end='')").await.stdout;
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("plotting-{version}"));
    if !cache.exists() {
        let mut pip = Command::new(tool("pip"));
        pip.args([
            "install",
            "--quiet",
            "--no-compile",
            "--only-binary=:all:",
            "--python-version",
            &version,
        ]);
        run(pip.arg("--target").arg(&cache).args(["matplotlib>=3.9,<4", "pandas>=2.2,<4"]));
    }
    let archive =
        Command::new("tar").args(["-c", "--exclude=tests", "."]).current_dir(cache).output();
    let packages = format!("~/.local/lib/python{version}/site-packages");
    sandbox.api().upload(pieces(&packages, true, &archive.unwrap().stdout)).await.unwrap();
}

#[tokio::test]
async fn figures_are_png_and_tables_html() {
    let sandbox = Fixture::start().await;
    install_matplotlib_and_pandas(&sandbox).await;
    let kinds = |result: &RunPythonResponse| {
        assert_eq!(result.error, None);
        result.displays.iter().map(|each| each.media_type.clone()).collect::<Vec<_>>()
    };
    let plots = sandbox
        .py("import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show()\nplt.bar([1], [2])")
        .await;
    assert_eq!(kinds(&plots), ["image/png", "image/png"]);
    assert!(plots.displays.iter().all(|each| each.data.starts_with(b"\x89PNG")));
    assert_eq!(kinds(&sandbox.py("figure, _ = plt.subplots(); figure").await), ["image/png"]);
    assert!(kinds(&sandbox.py("1").await).is_empty());

    let table = sandbox
        .py("import pandas\ntable = pandas.DataFrame({'a': [41]})\ndisplay(table, 7)\ntable + 1")
        .await;
    assert_eq!(kinds(&table), ["text/html", "text/html"]);
    assert_eq!((table.stdout.as_str(), table.result.as_str()), ("7\n", "    a\n0  42"));
    assert!(String::from_utf8_lossy(&table.displays[1].data).contains("<td>42</td>"));

    let noise = "import numpy; figure = plt.figure(dpi=500); \
        figure.figimage(numpy.random.default_rng(1).integers(0, 256, (2400, 3200, 3), 'uint8')); figure";
    assert_eq!(kinds(&sandbox.py(noise).await), ["image/png"]);

    let huge =
        sandbox.py("class Huge:\n    def _repr_html_(self): return 'x' * (13 << 20)\nHuge()").await;
    assert!(huge.displays.is_empty() && huge.stderr.contains("left out"), "{}", huge.stderr);
}

#[tokio::test]
async fn what_is_installed_is_importable_without_a_restart() {
    let sandbox = Fixture::start().await;
    sandbox.py("import os, site, subprocess, sys").await;
    let modules = "for n in a b c d; do mkdir $n.src; echo \"N = '$n'\" >$n.src/$n.py; done";
    let first = "S=$(python3 -m site --user-site); mkdir -p $S; echo $PWD/a.src >$S/dev.pth";
    sandbox.sh(&format!("{modules}; export S; {first}")).await;
    assert_eq!(sandbox.py("import a; a.N").await.result, "'a'");

    // An entry that is added to an existing file, by a subprocess of the same cell.
    let append = "subprocess.run(f'echo $PWD/b.src >>{site.USER_SITE}/dev.pth', shell=True)";
    assert_eq!(sandbox.py(&format!("{append}\nimport b; b.N")).await.result, "'b'");

    let hook = r#"
from pathlib import Path
Path(site.USER_SITE, "hook.py").write_text('''
import importlib.machinery, sys
class Finder:
    def find_spec(self, name, *_):
        return importlib.machinery.PathFinder.find_spec(name, ["/workspace/c.src"])
sys.meta_path.insert(0, Finder())
''')
Path(site.USER_SITE, "hook.pth").write_text("import hook; print('hooked')")
import c; c.N"#;
    let hooked = sandbox.py(hook).await;
    assert_eq!((&*hooked.result, &*hooked.stdout), ("'c'", "hooked\n"), "{hooked:?}");

    // A file that cannot be read stops nothing, and one that was read is not run again.
    sandbox.sh(r"printf '\377' >$S/bad.pth; echo $PWD/d.src >$S/last.pth").await;
    let last = sandbox.py("import d; d.N").await;
    assert_eq!((&*last.result, &*last.stdout), ("'d'", ""), "{last:?}");
    let system = "next(p for p in sys.path if p in site.getsitepackages())";
    let is_first = format!("sys.path.index('/workspace/d.src') < sys.path.index({system})");
    assert_eq!(sandbox.py(&is_first).await.result, "True");
}
