//! Fuzzes the proxy's reading of a git push and of the host's answers.
//!
//! The input is read as a push, as a report, and as objects that are then compressed into a pack.
//! It checks that:
//!
//! - The commands are the same however much follows them, and are each in the input as they were read.
//! - The default rules pass only a new branch or the session's own, and never a deletion.
//! - A refusal is a well-formed report that creates nothing.
//! - A pack gives the same ancestry however it is split.

#![no_main]

extern crate berth_fuzz as berth_api;

#[path = "../../../sandbox-svc/src/egress/git"]
#[allow(dead_code, reason = "the parts that make requests are not fuzzed")]
mod git {
    pub mod commands;
    pub mod pack;
    pub mod report;
    pub mod rules;
}

use std::io::Write;

use berth_api::sandbox::v1::PushRules;
use flate2::{Compression, write::ZlibEncoder};
use libfuzzer_sys::fuzz_target;
use sha1::{Digest, Sha1};

use self::git::commands::{Commands, Packets};
use self::git::pack::Commits;
use self::git::{report, rules};

fuzz_target!(|input: &[u8]| {
    report::fetched_objects(input);
    check_objects(input);
    let Ok(Some((commands, end))) = Commands::parse(input) else { return };
    assert_eq!(Commands::parse(&input[..end]).unwrap().unwrap().0, commands);
    assert_eq!(Commands::parse(&input[..end - 1]), Ok(None));

    let rules = PushRules { own_branches: vec!["refs/heads/own".into()], ..Default::default() };
    for command in &commands.list {
        let line = format!("{} {} {}", command.old, command.new, command.name);
        assert!(input.windows(line.len()).any(|part| part == line.as_bytes()));
        let is_zero = |id: &str| id.trim_matches('0').is_empty();
        let is_new = is_zero(&command.old) && command.name.starts_with("refs/heads/");
        let is_allowed = !is_zero(&command.new) && (is_new || command.name == "refs/heads/own");
        assert_eq!(rules::check(&rules, command).is_ok(), is_allowed);
        check_pack(&input[end..], &command.new);
    }

    let refusal = report::refusing(&commands, &vec![None; commands.list.len()]);
    let mut packets = Packets(&refusal);
    while packets.next().unwrap().is_some() {}
    assert!(packets.0.is_empty() && report::created_branches(&commands, &refusal).is_empty());
    assert!(report::created_branches(&commands, &input[end..]).len() <= commands.list.len());
});

/// Objects end with `\xff`, and their headers with `\xfe`. Mutating a real pack would only break its
/// checksums.
fn check_objects(input: &[u8]) {
    let objects = input.split(|byte| *byte == 0xff).filter_map(|object| {
        let at = object.iter().position(|byte| *byte == 0xfe)?;
        Some((&object[..at], &object[at + 1..]))
    });
    let objects = Vec::from_iter(objects.take(8));
    let Some((_, first)) = objects.first() else { return };
    let mut pack = [&b"PACK\0\0\0\x02\0\0\0"[..], &[objects.len() as u8]].concat();
    for (header, content) in &objects {
        pack.extend(*header);
        let mut encoder = ZlibEncoder::new(&mut pack, Compression::none());
        encoder.write_all(content).unwrap();
        encoder.finish().unwrap();
    }
    pack.extend([0; 20]);
    let tip = Sha1::digest([format!("commit {}\0", first.len()).as_bytes(), first].concat());
    check_pack(&pack, &hex::encode(tip));
}

fn check_pack(pack: &[u8], tip: &str) {
    let (mut at_once, mut in_parts) = (Commits::new(tip.len()), Commits::new(tip.len()));
    at_once.read(pack);
    for end in [pack.len() / 3, pack.len() / 2, pack.len()] {
        in_parts.read(&pack[..end]);
    }
    assert_eq!(at_once.ancestry(tip, &mut 100), in_parts.ancestry(tip, &mut 100));
}
