//! The names under which a server's tools are offered: `SERVER__TOOL`, in a form that every provider
//! accepts.
//!
//! A name depends only on the server's name and the tool's own, with one exception. Punctuation
//! becomes `_`, so `a.b` would share the name of an `a_b` or an `a/b`. It then gets a hash.

use std::collections::HashMap;

const MAX_BYTES: usize = 64;
/// Both ends of a long name are kept, since either may be what tells a model or a policy its purpose.
const TAIL_BYTES: usize = 20;

/// The name for each of `tools`, which must be distinct.
pub fn assign(server: &str, tools: &[&str]) -> Vec<String> {
    let mut claims = HashMap::<_, usize>::new();
    for tool in tools.iter().filter(|tool| fits(server, tool)) {
        *claims.entry(plain(server, tool)).or_default() += 1;
    }
    let name = |tool: &&str| {
        let plain = plain(server, tool);
        let is_verbatim = plain == format!("{server}__{tool}");
        let may_keep = fits(server, tool) && (is_verbatim || claims[&plain] == 1);
        if may_keep { plain } else { hashed(server, tool) }
    };
    tools.iter().map(name).collect()
}

/// The name that releases up to 0.1.0 gave to every tool, even if another had it too.
pub fn plain(server: &str, tool: &str) -> String {
    let mut name = sanitized(server, tool);
    name.truncate(MAX_BYTES);
    name
}

pub fn hashed(server: &str, tool: &str) -> String {
    let (name, hash) = (sanitized(server, tool), format!("_{:08x}", fnv1a(tool)));
    if name.len() + hash.len() <= MAX_BYTES {
        return name + &hash;
    }
    let head = &name[..MAX_BYTES - TAIL_BYTES - hash.len() - 1];
    format!("{head}{hash}_{}", &name[name.len() - TAIL_BYTES..])
}

fn fits(server: &str, tool: &str) -> bool {
    tool.is_ascii() && server.len() + "__".len() + tool.len() <= MAX_BYTES
}

pub fn sanitized(server: &str, tool: &str) -> String {
    format!("{server}__{tool}").replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}

/// Policies hold names, so this must never change.
fn fnv1a(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_name_that_fits_is_kept_and_any_other_gets_a_hash() {
        let long = "organization_billing_accounts_subscription_invoices_line_items_delete";
        assert_eq!(fnv1a("foobar"), 0xbf9c_f968);
        let hash = |tool| format!("{:08x}", fnv1a(tool));
        assert_eq!(
            assign("crm", &["find", "orders.find", "a.b", "a_b", "搜索", long]),
            [
                "crm__find".into(),
                "crm__orders_find".into(),
                format!("crm__a_b_{}", hash("a.b")),
                "crm__a_b".into(),
                format!("crm_____{}", hash("搜索")),
                format!("crm__organization_billing_accounts_{}_es_line_items_delete", hash(long)),
            ]
        );
    }

    #[test]
    fn names_are_valid_distinct_and_independent_of_order_and_of_unrelated_tools() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (server, stem) = ("s".repeat(rng.usize(1..=24)), "x".repeat(rng.usize(0..70)));
            let letters = ['a', '_', '.', '/', 'é', '検', '🦀'];
            let mut tool = || {
                let end = (0..rng.usize(1..4)).map(|_| letters[rng.usize(..letters.len())]);
                format!("{stem}{}", String::from_iter(end))
            };
            let tools = HashSet::<String>::from_iter((0..12).map(|_| tool()));
            let mut tools = Vec::from_iter(tools.iter().map(String::as_str));
            let names = assign(&server, &tools);
            assert_eq!(HashSet::<&String>::from_iter(&names).len(), tools.len(), "{names:?}");
            for (tool, name) in tools.iter().zip(&names) {
                assert!(name.len() <= 64 && name.starts_with(&format!("{server}__")), "{name}");
                assert!(name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_'), "{name}");
                if !(fits(&server, tool) && tool.contains(['.', '/'])) {
                    assert_eq!(assign(&server, &[tool]), std::slice::from_ref(name));
                }
            }
            tools.reverse();
            assert!(assign(&server, &tools).iter().rev().eq(&names));
        }
    }
}
