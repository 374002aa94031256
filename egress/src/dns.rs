//! Answers a guest's DNS queries from its rules alone. No query that is answered here leaves the host.

use mvm_api::Net;
use simple_dns::rdata::{A, RData};
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use crate::Reason;
use crate::domain::HostName;
use crate::filter::Shared;

/// The guest is not to cache an answer, since the rules can change.
const TTL: u32 = 0;

/// What becomes of a datagram for the guest's resolver.
pub(crate) enum Outcome {
    Answer(Vec<u8>),
    /// It goes to the host's name server.
    Forward,
    Drop,
}

pub(crate) fn handle(shared: &Shared, datagram: &[u8]) -> Outcome {
    let rules = &shared.policy.borrow().rules;
    let query = Packet::parse(datagram).ok().filter(|it| it.questions.len() == 1);
    let name = query.as_ref().map(|query| query.questions[0].qname.to_string());
    let uses_proxy =
        name.as_deref().and_then(HostName::parse).is_some_and(|it| rules.use_proxy_for(&it));
    if !uses_proxy && rules.net() == Net::Out {
        return Outcome::Forward;
    }
    let Some((query, name)) = query.zip(name) else { return Outcome::Drop };
    let (question, mut reply) = (&query.questions[0], Packet::new_reply(query.id()));
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());
    if !uses_proxy {
        shared.refusals.note(Reason::Dns, name);
        *reply.rcode_mut() = RCODE::NameError;
    } else if question.qtype == QTYPE::TYPE(TYPE::A) {
        let address = RData::A(A::from(shared.network.proxy));
        reply.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL, address));
    }
    reply.build_bytes_vec_compressed().map_or(Outcome::Drop, Outcome::Answer)
}
