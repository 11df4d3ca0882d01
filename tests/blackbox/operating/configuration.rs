//! Tests configuration by flags, environment variables and the config file.

use berth_api::sandbox::v1::GetNodeRequest;
use berth_tests::{Launch, command, repository};
use tempfile::NamedTempFile;

fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::with_suffix(".toml").unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

async fn output(program: &str, arguments: &[&str]) -> String {
    let output = command(program).args(arguments).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn a_flag_overrides_a_variable_which_overrides_the_file() {
    let config = file("max-sandboxes = 11");
    let with_file = || Launch::sandbox().env("BERTH_CONFIG", config.path().display());
    for (launch, expected) in [
        (with_file(), 11),
        (with_file().env("BERTH_MAX_SANDBOXES", ""), 11),
        (with_file().env("BERTH_MAX_SANDBOXES", 12), 12),
        (with_file().env("BERTH_MAX_SANDBOXES", 12).flag("max-sandboxes", 13), 13),
    ] {
        let sandbox = launch.start().await;
        let answer = sandbox.sandboxes().get_node(GetNodeRequest {}).await.unwrap();
        assert_eq!(answer.into_inner().node.unwrap().max_sandboxes, expected);
    }
}

#[tokio::test]
async fn an_error_in_the_file_stops_startup_and_gives_its_location() {
    for (text, expected) in [
        ("\nidle-timout = '1m'", ":2: unknown key `idle-timout`; did you mean `idle-timeout`?"),
        ("# Berth\n\nlease = 10", ":3: bad value for `lease`: time unit needed"),
        ("[providers.mine]\nbase_ur = 'x'", ":2: unknown field `base_ur`"),
    ] {
        let config = file(text);
        let path = config.path().display();
        let said = Launch::orchestrator_alone().flag("config", &path).refusal().await;
        assert!(said.contains(&format!("{path}{expected}")), "{said}");
    }
}

#[tokio::test]
async fn help_shows_no_secret_from_the_file_or_a_variable() {
    let config = file("token = 'from-the-file'");
    let mut help = command("berth-sandbox");
    help.args(["serve", "--config"]).arg(config.path()).arg("--help");
    let help = help.env("BERTH_TOKEN", "from-a-variable").output().await.unwrap().stdout;
    let help = String::from_utf8(help).unwrap();
    assert!(help.contains("BERTH_TOKEN") && !help.contains("from-"), "{help}");
}

#[tokio::test]
async fn every_server_flag_has_a_variable_and_a_row_in_the_manual() {
    let manual =
        std::fs::read_to_string(repository().join("docs/reference/configuration.md")).unwrap();
    for program in ["berth", "berth-sandbox"] {
        let help = output(program, &["serve", "--help"]).await;
        let flags =
            help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
        let flags: Vec<_> = flags.collect();
        assert!(flags.contains(&"listen"), "{help}");
        for flag in flags {
            let variable = format!("BERTH_{}]", flag.to_uppercase().replace('-', "_"));
            assert!(help.contains(&variable), "{program} --{flag} has no variable");
            let documented = manual.contains(&format!("`--{flag}`"));
            assert!(documented, "docs/reference/configuration.md lacks {program} --{flag}");
        }
    }
}

#[tokio::test]
async fn bash_completes_a_flag() {
    for program in ["berth", "berth-sandbox"] {
        let script = file(&output(program, &["completions", "bash"]).await);
        let press_tab = r#"
            source "$1"; COMP_WORDS=("$2" serve --monit); COMP_CWORD=2
            $(complete -p "$2" | sed 's/.*-F \([^ ]*\).*/\1/') "$2" --monit serve
            echo "${COMPREPLY[@]}""#;
        let mut bash = std::process::Command::new("bash");
        bash.args(["-c", press_tab, "bash"]).arg(script.path()).arg(program);
        assert_eq!(berth_tests::run(&mut bash), "--monitor-listen");
    }
}
