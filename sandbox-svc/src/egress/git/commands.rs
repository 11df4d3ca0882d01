//! Reads the commands at the start of a push, as `gitprotocol-pack(5)` defines them.

const MAX_COMMANDS: usize = 1_000;
const MAX_NAME_BYTES: usize = 1_024;
pub const BRANCHES: &str = "refs/heads/";

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("the push's commands are not in git's usual form")]
    Malformed,
    #[error("a signed push cannot be checked; push without --signed")]
    Signed,
    #[error("a push may change at most {MAX_COMMANDS} refs")]
    TooMany,
}

/// Moves a ref. The ids are in lower-case hexadecimal, and all zeros for no commit.
#[derive(Debug, PartialEq)]
pub struct Command {
    pub old: String,
    pub new: String,
    pub name: String,
}

#[derive(Debug, Default, PartialEq)]
pub struct Commands {
    pub list: Vec<Command>,
    /// Whether the report is wrapped in packets of its own.
    pub has_side_band: bool,
    pub has_options: bool,
}

impl Command {
    pub fn creates(&self) -> bool {
        self.old.bytes().all(|digit| digit == b'0')
    }

    pub fn deletes(&self) -> bool {
        self.new.bytes().all(|digit| digit == b'0')
    }

    pub fn creates_branch(&self) -> bool {
        self.creates() && !self.deletes() && self.name.starts_with(BRANCHES)
    }

    fn parse(line: &str) -> Option<Self> {
        let [old, new, name] = Vec::from_iter(line.split(' '))[..] else { return None };
        let is_plain = name.starts_with("refs/")
            && name.len() <= MAX_NAME_BYTES
            && !name.contains(char::is_control)
            && !name.contains("..")
            && !name.split('/').any(|part| part.is_empty() || part.starts_with('.'));
        let is_valid = is_plain && is_id(old) && is_id(new) && old.len() == new.len();
        is_valid.then(|| Self { old: old.into(), new: new.into(), name: name.into() })
    }
}

impl Commands {
    /// The commands and where the pack starts, or `None` if more input is needed.
    pub fn parse(input: &[u8]) -> Result<Option<(Self, usize)>, Unreadable> {
        let mut commands = Self::default();
        let mut packets = Packets(input);
        loop {
            let line = match packets.next()? {
                None => return Ok(None),
                Some(Packet::Flush) => break,
                Some(Packet::Data(line)) => line,
            };
            commands.add(str::from_utf8(line).map_err(|_| Unreadable::Malformed)?)?;
        }
        let mut is_in_options = commands.has_options;
        while is_in_options {
            let Some(packet) = packets.next()? else { return Ok(None) };
            is_in_options = matches!(packet, Packet::Data(_));
        }
        Ok(Some((commands, input.len() - packets.0.len())))
    }

    fn add(&mut self, line: &str) -> Result<(), Unreadable> {
        let line = line.strip_suffix('\n').unwrap_or(line);
        let (line, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        for capability in capabilities.split_ascii_whitespace() {
            self.has_side_band |= capability == "side-band-64k";
            // Git also finds a capability that is given a value.
            self.has_options |= capability.starts_with("push-options");
        }
        if line == "push-cert" {
            return Err(Unreadable::Signed);
        }
        if !line.strip_prefix("shallow ").is_some_and(is_id) {
            self.list.push(Command::parse(line).ok_or(Unreadable::Malformed)?);
        }
        if self.list.len() > MAX_COMMANDS { Err(Unreadable::TooMany) } else { Ok(()) }
    }
}

/// A SHA-1 or SHA-256 object id.
pub fn is_id(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
}

pub enum Packet<'a> {
    Flush,
    Data(&'a [u8]),
}

/// The unread part of a series of packets, each of which starts with its length in hexadecimal.
pub struct Packets<'a>(pub &'a [u8]);

impl<'a> Packets<'a> {
    /// `None` if more input is needed.
    pub fn next(&mut self) -> Result<Option<Packet<'a>>, Unreadable> {
        let Some((digits, rest)) = self.0.split_first_chunk::<4>() else { return Ok(None) };
        let mut length = [0; 2];
        hex::decode_to_slice(digits, &mut length).map_err(|_| Unreadable::Malformed)?;
        let (packet, rest) = match usize::from(u16::from_be_bytes(length)) {
            0 => (Packet::Flush, rest),
            1..4 => return Err(Unreadable::Malformed),
            length => match rest.split_at_checked(length - 4) {
                Some((data, rest)) => (Packet::Data(data), rest),
                None => return Ok(None),
            },
        };
        self.0 = rest;
        Ok(Some(packet))
    }
}

pub const FLUSH: &[u8] = b"0000";

pub fn packet(data: impl AsRef<[u8]>) -> Vec<u8> {
    let data = data.as_ref();
    [format!("{:04x}", data.len() + 4).as_bytes(), data].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(lines: &[&str]) -> Vec<u8> {
        let lines = lines.iter().map(|line| line.replace('A', &"a".repeat(40)));
        [Vec::from_iter(lines.flat_map(packet)), FLUSH.into()].concat()
    }

    #[test]
    fn commands_are_read_once_all_have_arrived() {
        let head = push(&["shallow A\n", "A A refs/heads/a\0 side-band-64k", "A A refs/tags/b\n"]);
        let (commands, end) = Commands::parse(&[&head[..], b"PACK"].concat()).unwrap().unwrap();
        assert_eq!(
            Vec::from_iter(commands.list.iter().map(|it| &it.name)),
            ["refs/heads/a", "refs/tags/b"]
        );
        assert!(commands.has_side_band && end == head.len());
        assert!((0..head.len()).all(|cut| Commands::parse(&head[..cut]) == Ok(None)));
    }

    #[test]
    fn what_a_server_could_read_in_another_way_is_refused() {
        for line in [
            "A A refs/heads/a b",
            "A A refs/heads/../a",
            "A A refs/heads//a",
            "A A HEAD",
            "A  A refs/a",
            "",
        ] {
            assert_eq!(Commands::parse(&push(&[line])), Err(Unreadable::Malformed), "{line}");
        }
        assert_eq!(Commands::parse(&push(&["push-cert\0 atomic"])), Err(Unreadable::Signed));
        assert_eq!(Commands::parse(b"0001"), Err(Unreadable::Malformed));
    }

    #[test]
    fn the_number_of_refs_is_limited() {
        let parse = |count| Commands::parse(&push(&vec!["A A refs/heads/a"; count])).map(drop);
        assert_eq!(
            (parse(MAX_COMMANDS), parse(MAX_COMMANDS + 1)),
            (Ok(()), Err(Unreadable::TooMany))
        );
    }
}
