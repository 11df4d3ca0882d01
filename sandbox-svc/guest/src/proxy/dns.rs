//! Reads a DNS query and writes its answer, as far as RFC 1035 is needed for one address.

use std::net::Ipv4Addr;

const HEADER_BYTES: usize = 12;
const MAX_NAME_BYTES: usize = 253;
const TYPE_A: [u8; 2] = [0, 1];
const REFUSED: u8 = 5;

pub struct Query<'a> {
    /// In lower case, with no final dot.
    pub name: String,
    wants_ipv4: bool,
    /// The header and the question.
    bytes: &'a [u8],
}

impl<'a> Query<'a> {
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        let (header, mut rest) = packet.split_first_chunk::<HEADER_BYTES>()?;
        let is_plain_query = header[2] & 0xf8 == 0 && header[4..6] == [0, 1];
        let mut labels = Vec::new();
        while let length @ 1.. = *rest.split_off_first()? {
            labels.push(str::from_utf8(rest.split_off(..usize::from(length))?).ok()?);
        }
        let (&[type_high, type_low, _, _], rest) = rest.split_first_chunk()?;
        let name = labels.join(".").to_ascii_lowercase();
        // The name is written into a request to the proxy.
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let is_name = name.len() <= MAX_NAME_BYTES && name.bytes().all(is_allowed);
        (is_plain_query && is_name).then(|| Self {
            name,
            wants_ipv4: [type_high, type_low] == TYPE_A,
            bytes: &packet[..packet.len() - rest.len()],
        })
    }

    /// With no address the query is refused, which programs report as they do having no DNS.
    pub fn answer(&self, address: Option<Ipv4Addr>) -> Vec<u8> {
        let code = if address.is_some() { 0 } else { REFUSED };
        let record = address.filter(|_| self.wants_ipv4);
        let mut answer = self.bytes.to_vec();
        answer[2] |= 0x80;
        answer[3] = 0x80 | code;
        answer[6..HEADER_BYTES].copy_from_slice(&[0, record.is_some().into(), 0, 0, 0, 0]);
        if let Some(address) = record {
            // The question's name, the type and class, a lifetime of 0, and the data's length.
            answer.extend([0xc0, HEADER_BYTES as u8, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4]);
            answer.extend(address.octets());
        }
        answer
    }
}
