//! Tests `deploy/quickstart`, using the binaries under test instead of the ones that it would
//! build.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use berth_tests::model::{Barrier, Model, Reply, local_model};
use berth_tests::{
    Port, Process, binary, command, docker, isolated, remove_instance, repository, tool,
};
use nix::sys::signal::Signal;
use tempfile::TempDir;

struct Quickstart {
    process: Process,
    scratch: TempDir,
}

impl Quickstart {
    fn start(configure: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let scratch = TempDir::new().unwrap();
        let mut command = isolated(repository().join("deploy/quickstart"));
        command.arg("--bin-dir").arg(binary("berth").parent().unwrap());
        command.env("TMPDIR", scratch.path()).env("BERTH_WARM", "0");
        Self { process: Process::spawn(configure(&mut command)), scratch }
    }

    /// Checks that the script left no temporary file, and returns its exit code and output.
    async fn finish(mut self) -> (Option<i32>, String) {
        let (status, output) = (self.process.wait().await, self.process.logs());
        assert_eq!(fs::read_dir(&self.scratch).unwrap().count(), 0);
        (status.code(), output)
    }
}

impl Drop for Quickstart {
    /// If the test fails, the script still gets a chance to stop its servers.
    fn drop(&mut self) {
        if self.process.exit_status().is_none() {
            self.process.signal(Signal::SIGTERM);
            for _ in 0..300 {
                if self.process.exit_status().is_none() {
                    std::thread::sleep(std::time::Duration::from_millis(100));
                }
            }
        }
    }
}

#[tokio::test]
async fn the_demo_says_that_it_is_scripted_and_reports_what_the_container_computed() {
    let (code, output) = Quickstart::start(|command| command).finish().await;
    assert_eq!(code, Some(0), "{output}");

    let orders = fs::read_to_string(repository().join("tests/demo/orders.csv")).unwrap();
    let mut cents = BTreeMap::<&str, u64>::new();
    for order in orders.lines().skip(1) {
        let fields = Vec::from_iter(order.splitn(4, ','));
        let amount = fields[3].replace(['"', ',', '.'], "");
        *cents.entry(fields[2]).or_default() += amount.parse().unwrap_or(0);
    }
    let (region, most) = cents.into_iter().max_by_key(|(_, cents)| *cents).unwrap();
    let answer =
        format!("The {region} region brings in the most: {}.{:02}", most / 100, most % 100);
    for part in ["NO REAL MODEL", "ValueError", &answer] {
        assert!(output.contains(part), "no {part:?} in {output}");
    }
}

#[tokio::test]
async fn what_git_ignores_is_sent_only_with_no_ignore() {
    let project = TempDir::new().unwrap();
    fs::write(project.path().join(".gitignore"), "*.key").unwrap();
    fs::write(project.path().join("a.key"), "").unwrap();
    for (flags, expected) in [(&[][..], "git ignores: a.key"), (&["--no-ignore"], "sent ./a.key")] {
        let run = Quickstart::start(|command| {
            command.current_dir(&project).args(flags);
            command.args(["--scripted", "--file", ".", "$ echo sent $(find -name *.key)"])
        });
        let (code, output) = run.finish().await;
        assert!(code == Some(0) && output.contains(expected), "{output}");
    }
}

#[tokio::test]
async fn data_dir_keeps_the_session_and_the_flags_of_berth_run_are_passed_on() {
    let folder = TempDir::new().unwrap();
    let run = Quickstart::start(|command| {
        command.current_dir(&folder).env("BERTH_PACKAGE_MIRROR", "go=https://mirror.test/go");
        command.args(["--scripted", "--data-dir", "data", "--output", "out"]);
        command.args(["--network", "packages", "$ echo $GOPROXY > f"])
    });
    let (code, output) = run.finish().await;
    let read = |path| fs::read_to_string(folder.path().join(path)).unwrap();
    remove_instance(&read("data/sandbox/instance"));
    assert_eq!(code, Some(0), "{output}");
    assert_eq!(read("out/f"), "https://mirror.test/go\n");
}

#[tokio::test]
async fn a_mistake_is_refused_with_advice() {
    for (arguments, advice) in [
        (&["Do it"][..], "export ANTHROPIC_API_KEY"),
        (&["Do", "it"], "in quotes"),
        (&[" "], "blank"),
        (&["--local", "models/lost.gguf"], "neither a file nor"),
        (&["--file", "lost.csv"], "there is no lost.csv"),
    ] {
        let (code, output) = Quickstart::start(|command| command.args(arguments)).finish().await;
        assert!(code == Some(1) && output.contains(advice), "{output}");
    }
    let no_engine = TempDir::new().unwrap();
    let host = format!("unix://{}/docker.sock", no_engine.path().display());
    let (code, output) =
        Quickstart::start(|command| command.env("DOCKER_HOST", host)).finish().await;
    assert!(code == Some(1) && output.contains("Docker engine does not answer"), "{output}");
}

#[tokio::test]
async fn a_task_goes_unchanged_to_the_provider_that_the_environment_names() {
    const TASK: &str = "--say \"$(hi)\" `there` *";
    let model = Model::replies([Reply::error(400, "Not today")]).await;
    for (variables, path) in model.env().chunks(2).zip(["/messages", "/chat/completions"]) {
        let run = Quickstart::start(|command| command.envs(variables.to_vec()).args(["--", TASK]));
        let (code, output) = run.finish().await;
        assert!(code != Some(0) && output.contains(&format!("{path} answered 400")), "{output}");
        assert_eq!(model.last_request().user_texts(), [TASK]);
    }
}

#[tokio::test]
async fn ctrl_c_during_a_task_leaves_nothing_behind() {
    use std::os::unix::process::CommandExt;

    let thinking = Barrier::new();
    let model = Model::replies([Reply::bash("touch f"), Reply::empty().held(&thinking)]).await;
    let run = Quickstart::start(|command| command.envs(model.env()).arg("Go").process_group(0));
    thinking.arrived().await;
    let scratch = fs::read_dir(&run.scratch).unwrap().next().unwrap().unwrap().path();
    let instance = fs::read_to_string(scratch.join("data/sandbox/instance")).unwrap();
    let filter = format!("--filter=label=berth.instance={instance}");
    assert_ne!(docker(&["volume", "ls", "--quiet", &filter]), "");
    let group = nix::unistd::Pid::from_raw(run.process.pid().cast_signed());
    nix::sys::signal::killpg(group, Signal::SIGINT).unwrap();
    assert_eq!(run.finish().await.0, Some(130));
    assert_eq!(docker(&["ps", "--all", "--quiet", &filter]), "");
    assert_eq!(docker(&["volume", "ls", "--quiet", &filter]), "");
}

#[tokio::test]
async fn serve_stays_up_until_it_is_stopped_and_the_next_one_has_its_sessions() {
    let (port, sandbox_port, data) = (Port::reserve(), Port::reserve(), TempDir::new().unwrap());
    for (task, answer) in [("$ echo 6 > f", ""), (">>> int(open('f').read()) * 7", "42")] {
        let run = Quickstart::start(|command| {
            command.env("XDG_DATA_HOME", data.path());
            command.env("BERTH_LISTEN", port.address().to_string());
            command.env("BERTH_SANDBOX_LISTEN", sandbox_port.address().to_string()).arg("--serve")
        });
        run.process.wait_for_log("Ctrl-C stops").await;
        let server = format!("--server=http://{}", port.address());
        let output = command("berth").args(["run", &server, "--session=s", task]).output().await;
        let output = output.unwrap();
        assert!(output.status.success(), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stdout).contains(answer), "{output:?}");
        // The README's calls to the sandbox service carry no token.
        let address = sandbox_port.address().to_string();
        let get_node = ["-plaintext", &address, "berth.sandbox.v1.SandboxService/GetNode"];
        berth_tests::run(isolated(tool("grpcurl")).args(get_node));

        run.process.signal(Signal::SIGTERM);
        assert_eq!(run.finish().await.0, Some(143));
        assert!(std::net::TcpListener::bind(sandbox_port.address()).is_ok());
    }
    remove_instance(&fs::read_to_string(data.path().join("berth/sandbox/instance")).unwrap());
}

#[tokio::test]
async fn local_serves_a_real_model_with_llama_cpp() {
    let tools = tool("llama-server");
    let run = Quickstart::start(|command| {
        command.env("BERTH_TOOLS", tools.ancestors().nth(3).unwrap());
        // Greedy sampling, on one thread.
        command.env("LLAMA_ARG_TOP_K", "1").env("LLAMA_ARG_THREADS", "1");
        command.arg("--local").arg(local_model()).arg("Use the python tool to compute 1234*5678")
    });
    let (code, output) = run.finish().await;
    assert!(code == Some(0) && output.contains("The tool printed 7006652"), "{output}");
}
