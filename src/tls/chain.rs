//! Verifies a client's chain by the rules of Go's `crypto/x509`, which are the apiserver's.
//!
//! webpki's rules differ in both directions. It asks nothing of a root, not even that it is still
//! valid, and nothing of a CA's key usage; and it refuses leaves that Go takes: X.509 v1, `CA:TRUE`
//! and "any" extended key usage. Either would change who a client is.

use rustls::pki_types::{CertificateDer, UnixTime};
use x509_parser::prelude::{FromDer, ParsedExtension, X509Certificate, X509Version};

use super::signature::{PROVIDER, is_signed_by};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChainError {
    #[error("cannot be read")]
    Malformed,
    #[error("has expired, or is not valid yet")]
    OutOfDate,
    #[error("is not for client authentication")]
    WrongUsage,
    #[error("has a critical extension that is not understood")]
    CriticalExtension,
    #[error("is not signed by the client CA")]
    UnknownIssuer,
}

/// On success, the Unix time until which the whole chain is valid.
pub fn verify(
    chain: &[CertificateDer<'_>],
    roots: &[CertificateDer<'_>],
    now: UnixTime,
) -> Result<u64, ChainError> {
    let (parsed_chain, parsed_roots) = (parse_all(chain)?, parse_all(roots)?);
    let (leaf, intermediates) = parsed_chain.split_first().ok_or(ChainError::Malformed)?;
    let mut search = Search {
        intermediates,
        roots: &parsed_roots,
        now: now.as_secs(),
        signatures_left: MOST_SIGNATURES,
    };
    search.check_alone(leaf)?;
    let mut path = vec![leaf];
    if !roots.contains(&chain[0]) && !search.extend(&mut path) {
        return Err(ChainError::UnknownIssuer);
    }
    if path[1..].iter().any(|ca| is_constrained(ca)) && !meets_constraints(&path, now) {
        return Err(ChainError::UnknownIssuer);
    }
    Ok(path.iter().map(|link| validity(link).1).min().unwrap_or_default())
}

fn parse_all<'a>(all: &'a [CertificateDer<'_>]) -> Result<Vec<X509Certificate<'a>>, ChainError> {
    let parse = |der: &'a CertificateDer<'_>| match X509Certificate::from_der(der) {
        Ok(([], certificate)) if certificate.extensions_map().is_ok() => Ok(certificate),
        _ => Err(ChainError::Malformed),
    };
    all.iter().map(parse).collect()
}

struct Search<'s, 'a> {
    intermediates: &'s [X509Certificate<'a>],
    roots: &'s [X509Certificate<'a>],
    now: u64,
    signatures_left: u32,
}

impl<'s, 'a> Search<'s, 'a> {
    /// Lengthens `path` up to a root, if there is a way.
    fn extend(&mut self, path: &mut Vec<&'s X509Certificate<'a>>) -> bool {
        let roots = self.roots.iter().map(|root| (root, true));
        for (parent, is_root) in roots.chain(self.intermediates.iter().map(|ca| (ca, false))) {
            if self.may_follow(path, parent, is_root) {
                path.push(parent);
                if is_root || self.extend(path) {
                    return true;
                }
                path.pop();
            }
        }
        false
    }

    fn may_follow(
        &mut self,
        path: &[&X509Certificate<'_>],
        parent: &X509Certificate<'_>,
        is_root: bool,
    ) -> bool {
        let [.., child] = path else { return false };
        let is_ca = match parent.basic_constraints() {
            Ok(Some(constraints)) => {
                let longest = constraints.value.path_len_constraint;
                constraints.value.ca
                    && longest.is_none_or(|longest| path.len() - 1 <= longest as usize)
            }
            Ok(None) => is_root && parent.version() != X509Version::V3,
            Err(_) => false,
        };
        let may_sign = parent.key_usage().is_ok_and(|usage| {
            usage.is_none_or(|usage| usage.value.flags == 0 || usage.value.key_cert_sign())
        });
        let plausible = parent.subject().as_raw() == child.issuer().as_raw()
            && is_ca
            && may_sign
            && self.check_alone(parent).is_ok()
            && path.iter().all(|link| link.as_raw() != parent.as_raw());
        if !plausible || self.signatures_left == 0 {
            return false;
        }
        self.signatures_left -= 1;
        is_signed_by(child, parent)
    }

    /// What holds for every certificate of a chain, roots included.
    fn check_alone(&self, certificate: &X509Certificate<'_>) -> Result<(), ChainError> {
        let (from, until) = validity(certificate);
        if !(from..until).contains(&self.now) {
            return Err(ChainError::OutOfDate);
        }
        certificate.extensions().iter().try_for_each(|extension| {
            match extension.parsed_extension() {
                ParsedExtension::ExtendedKeyUsage(usage) if usage.any || usage.client_auth => {
                    Ok(())
                }
                ParsedExtension::ExtendedKeyUsage(_) => Err(ChainError::WrongUsage),
                ParsedExtension::ParseError { .. } => Err(ChainError::Malformed),
                ParsedExtension::BasicConstraints(_)
                | ParsedExtension::KeyUsage(_)
                | ParsedExtension::SubjectAlternativeName(_)
                | ParsedExtension::NameConstraints(_)
                | ParsedExtension::CRLDistributionPoints(_)
                | ParsedExtension::CertificatePolicies(_) => Ok(()),
                _ if extension.critical => Err(ChainError::CriticalExtension),
                _ => Ok(()),
            }
        })
    }
}

fn validity(certificate: &X509Certificate<'_>) -> (u64, u64) {
    let seconds = |time: x509_parser::time::ASN1Time| time.timestamp().try_into().unwrap_or(0);
    (seconds(certificate.validity().not_before), seconds(certificate.validity().not_after))
}

fn is_constrained(ca: &X509Certificate<'_>) -> bool {
    !matches!(ca.name_constraints(), Ok(None))
}

/// Name constraints are rare and intricate, so webpki has to accept such a path as well.
fn meets_constraints(path: &[&X509Certificate<'_>], now: UnixTime) -> bool {
    let path: Vec<_> = path.iter().map(|link| CertificateDer::from(link.as_raw())).collect();
    let [leaf, intermediates @ .., root] = &path[..] else {
        return false;
    };
    let (Ok(leaf), Ok(root)) =
        (webpki::EndEntityCert::try_from(leaf), webpki::anchor_from_trusted_cert(root))
    else {
        return false;
    };
    let (algorithms, usage) =
        (PROVIDER.signature_verification_algorithms.all, webpki::KeyUsage::client_auth());
    leaf.verify_for_usage(algorithms, &[root], intermediates, now, usage, None, None).is_ok()
}

/// Anyone can send a chain, and the search runs on the data thread. Go allows 100.
const MOST_SIGNATURES: u32 = 16;

#[cfg(test)]
mod tests {
    use rcgen::{
        BasicConstraints, CertificateParams, CustomExtension, DnType,
        ExtendedKeyUsagePurpose as Usage, GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose,
        NameConstraints, date_time_ymd,
    };

    use super::*;

    type Tweak = fn(&mut CertificateParams);
    const PLAIN: Tweak = |_| {};

    /// Root, intermediate and leaf, each changed by its tweak.
    fn issue(tweaks: [Tweak; 3]) -> Vec<CertificateDer<'static>> {
        let mut issuer = None;
        let issue_next = |(name, tweak): (&str, Tweak)| {
            let mut params = CertificateParams::new(["client.example".to_owned()]).unwrap();
            params.distinguished_name.push(DnType::CommonName, name);
            if name != "leaf" {
                params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            }
            tweak(&mut params);
            let key = KeyPair::generate().unwrap();
            let certificate = match &issuer {
                Some(issuer) => params.signed_by(&key, issuer),
                None => params.self_signed(&key),
            };
            issuer = Some(Issuer::new(params, key));
            certificate.unwrap().der().clone()
        };
        ["root", "intermediate", "leaf"].into_iter().zip(tweaks).map(issue_next).collect()
    }

    fn judge(tweaks: [Tweak; 3]) -> Result<u64, ChainError> {
        let all = issue(tweaks);
        verify(&[all[2].clone(), all[1].clone()], &all[..1], UnixTime::now())
    }

    fn permit(params: &mut CertificateParams, domain: &str) {
        let permitted_subtrees = vec![GeneralSubtree::DnsName(domain.to_owned())];
        params.name_constraints =
            Some(NameConstraints { permitted_subtrees, excluded_subtrees: vec![] });
    }

    #[test]
    fn accepts_what_go_accepts() {
        let leaves: [Tweak; 4] = [
            PLAIN,
            |leaf| leaf.extended_key_usages = vec![Usage::ServerAuth, Usage::ClientAuth],
            |leaf| leaf.extended_key_usages = vec![Usage::Any],
            |leaf| leaf.is_ca = IsCa::Ca(BasicConstraints::Unconstrained),
        ];
        for (index, leaf) in leaves.into_iter().enumerate() {
            assert!(judge([PLAIN, PLAIN, leaf]).is_ok(), "leaf {index}");
        }
        assert!(judge([|root| permit(root, "example"), PLAIN, PLAIN]).is_ok());
        let pinned = &issue([PLAIN; 3])[2..];
        assert!(verify(pinned, pinned, UnixTime::now()).is_ok());
    }

    #[test]
    fn a_chain_lasts_as_long_as_its_shortest_link() {
        let until = judge([PLAIN, |ca| ca.not_after = date_time_ymd(2100, 1, 1), PLAIN]);
        assert_eq!(until, Ok(4_102_444_800));
    }

    #[test]
    fn a_fault_in_any_link_breaks_the_chain() {
        let anywhere: [(Tweak, ChainError); 4] = [
            (|link| link.not_after = date_time_ymd(2001, 1, 1), ChainError::OutOfDate),
            (|link| link.not_before = date_time_ymd(2999, 1, 1), ChainError::OutOfDate),
            (|link| link.extended_key_usages = vec![Usage::ServerAuth], ChainError::WrongUsage),
            (
                |link| {
                    link.custom_extensions =
                        vec![CustomExtension::from_oid_content(&[1, 2, 3], vec![5, 0])];
                    link.custom_extensions[0].set_criticality(true);
                },
                ChainError::CriticalExtension,
            ),
        ];
        let in_a_ca: [Tweak; 4] = [
            |ca| ca.is_ca = IsCa::NoCa,
            |ca| ca.is_ca = IsCa::ExplicitNoCa,
            |ca| ca.key_usages = vec![KeyUsagePurpose::DigitalSignature],
            |ca| permit(ca, "other"),
        ];
        for (fault, error) in anywhere {
            assert_eq!(judge([PLAIN, PLAIN, fault]), Err(error));
        }
        for (index, fault) in
            anywhere.map(|(fault, _)| fault).into_iter().chain(in_a_ca).enumerate()
        {
            assert_eq!(
                judge([fault, PLAIN, PLAIN]),
                Err(ChainError::UnknownIssuer),
                "root {index}"
            );
            assert_eq!(judge([PLAIN, fault, PLAIN]), Err(ChainError::UnknownIssuer), "CA {index}");
        }
        let no_intermediates: Tweak =
            |root| root.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        assert_eq!(judge([no_intermediates, PLAIN, PLAIN]), Err(ChainError::UnknownIssuer));
    }

    #[test]
    fn the_right_names_are_not_enough() {
        let (ours, theirs) = (issue([PLAIN; 3]), issue([PLAIN; 3]));
        for chain in [
            vec![theirs[2].clone(), ours[1].clone()],
            vec![theirs[2].clone(), theirs[1].clone(), theirs[0].clone()],
            vec![ours[2].clone()],
        ] {
            assert_eq!(verify(&chain, &ours[..1], UnixTime::now()), Err(ChainError::UnknownIssuer));
        }
    }
}
