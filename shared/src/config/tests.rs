//! The precedence of settings, and the errors reported for a `--config` file.

use std::collections::BTreeMap;

use super::*;
use crate::{server::ServerArgs, telemetry::TelemetryArgs};

#[derive(Parser)]
enum Cli {
    Serve(Box<Serve>),
    Doctor {
        #[arg(long)]
        quick: bool,
    },
}

#[derive(clap::Args)]
struct Serve {
    #[command(flatten)]
    server: ServerArgs<1>,
    #[command(flatten)]
    telemetry: TelemetryArgs,
    #[arg(long, value_delimiter = ',')]
    peer: Vec<u8>,
    #[arg(long, env = "BERTH_SERVE_QUICK")]
    quick: bool,
}

#[derive(Debug, PartialEq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Provider {
    base_url: String,
}

type Providers = BTreeMap<String, Provider>;

fn serve(file: impl AsRef<[u8]>, flags: &str) -> Result<(Box<Serve>, Providers), String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("berth.toml");
    std::fs::write(&path, file).unwrap();
    let line = format!("berth serve --config {} {flags}", path.display());
    let short = |error: String| error.split_once("berth.toml").unwrap().1.trim().to_owned();
    let (cli, file) = parse_from(line.split_whitespace().map(Into::into).collect(), &["providers"])
        .map_err(|error| short(error.to_string()))?;
    let Cli::Serve(serve) = cli else { panic!("another subcommand") };
    Ok((serve, file.table("providers").map_err(|error| short(error.to_string()))?))
}

#[test]
fn a_flag_overrides_the_file_which_overrides_the_default() {
    let file =
        "listen = '127.0.0.1:2'\nmax_calls = 1_000\ninsecure = true\npeer = [1, 2]\nquick = true";
    let (args, _) = serve(file, "--listen 127.0.0.1:3").unwrap();
    assert_eq!(args.server.listen.port(), 3);
    assert_eq!(args.server.max_calls.get(), 1000);
    assert_eq!(args.server.shutdown_timeout.as_secs(), 5);
    assert!(args.server.insecure);
    assert_eq!(args.peer, [1, 2]);
    assert_eq!(serve(file, "--peer 9").unwrap().0.peer, [9]);
}

#[test]
fn a_flag_with_a_variable_of_its_own_has_a_key_of_its_own() {
    assert!(!serve("quick = true", "").unwrap().0.quick);
    assert!(serve("serve-quick = true", "").unwrap().0.quick);
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let file = "\u{feff}max-calls = 7\r\n[providers.mine]\r\nbase_url = 'x'\r\n";
    let (args, providers) = serve(file, "").unwrap();
    assert_eq!(args.server.max_calls.get(), 7);
    assert_eq!(providers["mine"], Provider { base_url: "x".into() });

    let utf16: Vec<u8> = file.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(serve(utf16, "").err().unwrap(), ": is not UTF-8 text; save it as UTF-8");
}

#[test]
fn an_error_is_reported_with_its_line_and_a_hint() {
    for (file, expected) in [
        ("\nlisen = 'x'", ":2: unknown key `lisen`; did you mean `listen`?"),
        ("zzz = 1", ":1: unknown key `zzz`; the keys are the flags' names, which --help lists"),
        ("[provider.a]", ":1: unknown key `provider`; did you mean `providers`?"),
        ("max-calls = 1\nmax_calls = 2", ":2: `max-calls` is set twice; keep one"),
        ("peer = [\n1,\n-1]", ":3: bad value for `peer`: -1 is not in 0..=255; expected PEER"),
        ("listen = ['a']", ":1: bad value for `listen`: it cannot be a TOML array"),
        (
            "listen = 7420",
            ":1: bad value for `listen`: invalid socket address syntax; the default is \"127.0.0.1:1\"",
        ),
        (
            "log-format = 'jsn'",
            ":1: bad value for `log-format`: the choices are text, json; did you mean `json`?",
        ),
        (
            "[providers.a]\nbase_uri = 'x'",
            ":2: unknown field `base_uri`, expected `base_url`; did you mean `base_url`?",
        ),
    ] {
        assert_eq!(serve(file, "").err().unwrap(), expected);
    }
    assert!(serve("\n\nlisten = 127.0.0.1", "").err().unwrap().starts_with(":3: not TOML: "));
    for (pasted, character) in [("max-calls =\u{a0}7", "U+00A0"), ("listen = “x”", "U+201C")] {
        let error = serve(pasted, "").err().unwrap();
        assert!(error.ends_with(character), "{error}");
    }
}
