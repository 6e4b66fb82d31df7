# A tag such as v0.2.0 publishes the image and the chart to the repository owner's GitHub packages.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  publish:
    needs: ci
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    env:
      CHART: charts/cluster-bare-autoscaler
    steps:
      - uses: actions/checkout@v4
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: azure/setup-helm@v4

      - name: Check the tag against the project's version
        run: |
          version=$(sed -n 's/^version = "\(.*\)"$/\1/p' pyproject.toml)
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::the tag is $GITHUB_REF_NAME, but pyproject.toml says $version"
            exit 1
          fi
          echo "VERSION=$version" >>"$GITHUB_ENV"
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_ENV"

      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"

      - name: Publish the image
        run: make image IMAGE="$REGISTRY/cluster-bare-autoscaler" PUSH=1

      - name: Publish the chart, with that image as its default
        run: |
          sed -i "s|repository: localhost/|repository: $REGISTRY/|" "$CHART/values.yaml"
          helm package "$CHART" --destination dist
          helm push "dist/cluster-bare-autoscaler-$VERSION.tgz" "oci://$REGISTRY/charts"
