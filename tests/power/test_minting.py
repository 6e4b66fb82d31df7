"""How long a minted token is used again."""

from cba_controller.agents import minting


async def test_a_token_is_used_again_until_it_is_refused(monkeypatch):
    monkeypatch.setattr(minting, "_RETRY_S", 0)
    tokens = iter("ab")

    async def mint(audiences):
        return next(tokens)

    minter = minting.Minter(mint)
    first = minter.start(("wake",), once=False)
    assert [await first, await minter.start(("wake",), once=False)] == ["a", "a"]
    minter.renew_soon(first)
    assert await minter.start(("wake",), once=False) == "b"
