//! Writes and reads the short messages around a push: its report, and a fetch of one commit.

use std::collections::BTreeSet;

use super::commands::{Commands, FLUSH, Packet, Packets, packet};
use super::rules::Refusal;

const DATA_BAND: u8 = 1;
const MAX_BAND_BYTES: usize = 65_515;

/// A report that rejects every command, since none of a refused push is sent.
pub fn refusing(commands: &Commands, refusals: &[Option<Refusal>]) -> Vec<u8> {
    let mut report = packet("unpack ok\n");
    for (command, refusal) in commands.list.iter().zip(refusals) {
        let reason =
            refusal.map_or("another ref of this push is refused".into(), |it| it.to_string());
        report.extend(packet(format!("ng {} Berth: {reason}\n", command.name)));
    }
    report.extend(FLUSH);
    if !commands.has_side_band {
        return report;
    }
    let bands = report.chunks(MAX_BAND_BYTES).flat_map(|it| packet([&[DATA_BAND], it].concat()));
    bands.chain(FLUSH.iter().copied()).collect()
}

pub fn created_branches(commands: &Commands, response: &[u8]) -> Vec<String> {
    let report = if commands.has_side_band {
        let bands = data(response).filter_map(|band| band.strip_prefix(&[DATA_BAND]));
        bands.flatten().copied().collect()
    } else {
        response.to_vec()
    };
    let accepted = data(&report).filter_map(|line| line.trim_ascii_end().strip_prefix(b"ok "));
    let accepted = BTreeSet::from_iter(accepted);
    let created = commands.list.iter().filter(|it| it.creates_branch()).map(|it| &it.name);
    created.filter(|name| accepted.contains(name.as_bytes())).cloned().collect()
}

/// The packets before the first flush.
fn data(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut packets = Packets(input);
    std::iter::from_fn(move || match packets.next() {
        Ok(Some(Packet::Data(data))) => Some(data),
        _ => None,
    })
}

/// A request for `git-upload-pack`. It asks for no side band, so the pack comes unwrapped.
pub fn fetch(want: &str, haves: BTreeSet<&str>) -> Vec<u8> {
    let mut request = [packet(format!("want {want} multi_ack_detailed\n")), FLUSH.into()].concat();
    request.extend(haves.iter().flat_map(|have| packet(format!("have {have}\n"))));
    request.extend(packet("done\n"));
    request
}

/// How many objects the answer to [`fetch`] has, if its pack has begun.
pub fn fetched_objects(answer: &[u8]) -> Option<u32> {
    let mut packets = Packets(answer);
    while !packets.0.starts_with(b"PACK") {
        packets.next().ok()??;
    }
    Some(u32::from_be_bytes(*packets.0.get(8..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use super::super::commands::Command;
    use super::*;

    #[test]
    fn a_branch_counts_as_created_only_if_the_host_accepted_its_creation() {
        let command = |old: &str, name: &str| Command {
            old: old.repeat(40),
            new: "1".repeat(40),
            name: format!("refs/heads/{name}"),
        };
        let list = vec![command("0", "new"), command("0", "taken"), command("2", "old")];
        let commands = Commands { list, has_side_band: true, has_options: false };
        let lines = [
            "unpack ok\n",
            "ok refs/heads/new\n",
            "ng refs/heads/taken no\n",
            "ok refs/heads/old\n",
        ];
        let report = Vec::from_iter(lines.into_iter().flat_map(packet));
        let (first, second) = report.split_at(20);
        let from_a_hook = [&[2], &packet("ok refs/heads/taken\n")[..]].concat();
        let bands = [[&[1], first].concat(), from_a_hook, [&[1], second].concat()];
        let response = Vec::from_iter(bands.into_iter().flat_map(packet));
        assert_eq!(created_branches(&commands, &response), ["refs/heads/new"]);
        assert!(created_branches(&commands, &refusing(&commands, &[None; 3])).is_empty());
    }
}
