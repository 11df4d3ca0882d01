//! No event contains the secret, clients see no sealed text, and a call runs with the arguments that
//! its author wrote, never with a placeholder in the secret's place.

use berth_api::v1::Event;
use berth_machine::projection::for_clients;
use prost::Message;

use super::Findings;
use super::Invariant::{CallsRunAsWritten, SecretsStayMasked};
use crate::secrets::{self, KEY, SECRET};

pub fn logged(event: &Event, findings: &mut Findings) {
    let bytes = event.encode_to_vec();
    findings.require(SecretsStayMasked, !contains(&bytes, SECRET.as_bytes()), || {
        format!("{event:?} contains the secret")
    });
    let sealed = KEY.scramble(SECRET);
    if contains(&bytes, &sealed) {
        let shown = for_clients(event.clone());
        findings.require(SecretsStayMasked, !contains(&shown.encode_to_vec(), &sealed), || {
            format!("clients are shown sealed text in {shown:?}")
        });
    }
}

pub fn ran(tool: &str, label: &str, findings: &mut Findings) {
    // These store their text, so they are given the masked arguments.
    if matches!(tool, "memory_save" | "spawn_agent") {
        findings.require(SecretsStayMasked, !label.contains(SECRET), || {
            format!("{tool} is given the secret")
        });
    } else {
        findings.require(CallsRunAsWritten, !label.contains(&secrets::placeholder()), || {
            format!("{tool} runs with a placeholder: {label}")
        });
    }
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}
