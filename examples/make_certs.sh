#!/usr/bin/env bash
# make_certs.sh FOLDER NAME [ADDRESS...]
# Writes NAME.pem and NAME.key, signed by FOLDER's CA, which the first call makes. A daemon's
# certificate needs every host name and IP address that it is called by; a client's needs none.
set -euo pipefail
umask 077

folder=${1:?usage: make_certs.sh FOLDER NAME [ADDRESS...]}
name=${2:?usage: make_certs.sh FOLDER NAME [ADDRESS...]}
shift 2
[[ $name =~ ^[[:alnum:]][[:alnum:]._-]*$ && $name != ca ]] || { echo "bad name: $name" >&2; exit 2; }

names="DNS:localhost,IP:127.0.0.1"
for address; do
    [[ $address =~ ^[[:alnum:].:*-]+$ ]] || { echo "bad address: $address" >&2; exit 2; }
    if [[ $address =~ ^[0-9.]+$|: ]]; then names+=",IP:$address"; else names+=",DNS:$address"; fi
done

mkdir -p -- "$folder" && cd -- "$folder"
new_key() { openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$1"; }

if [[ ! -e ca.key ]]; then
    new_key ca.key
    openssl req -x509 -key ca.key -subj "/CN=stepring CA" -days 3650 -out ca.pem \
        -addext "keyUsage=critical,keyCertSign"
fi
new_key "$name.key"
openssl req -new -key "$name.key" -subj "/CN=$name" |
    openssl x509 -req -CA ca.pem -CAkey ca.key -CAcreateserial -days "${DAYS:-365}" -out "$name.pem" \
        -extfile <(printf 'subjectAltName=%s\nextendedKeyUsage=serverAuth,clientAuth\n' "$names")
chmod 644 ca.pem "$name.pem"
