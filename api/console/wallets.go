package console

import "toolgate/internal/execution/treasury"

type walletHandler struct{ treasury *treasury.Service }

func (h walletHandler) listEndpoints() []endpoint {
	return []endpoint{
		newListPage("/wallets", "wallets", "Wallets", h.treasury.ListWallets),
		newAction("/wallets/credit", h.treasury.Credit, "Coins added"),
	}
}
